"""Run bubblenet on the head node of a cluster that `ray up` has started.

    ray submit cluster.yaml launcher.py -- run CONFIG --data PATH --out DIR

All paths refer to the head node. `ray submit` drops the quotes around arguments, so put any setting
that contains a space or a brace into CONFIG.
"""

import sys

from bubblenet.cli import main

arguments = sys.argv[1:]
command = arguments.pop(0) if arguments[:1] in (["run"], ["compare"]) else "run"
sys.argv = ["bubblenet", command, "--address", "auto", *arguments]
main()
