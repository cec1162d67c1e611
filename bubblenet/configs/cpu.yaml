# The default search for 30 minutes on CPUs, even if a GPU is available.
# Image sizes and epochs are derived from the data and a short throughput measurement.
minutes: 30
cluster: {gpus: 0}
