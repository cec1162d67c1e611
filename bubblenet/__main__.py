from bubblenet.cli import main

main()
