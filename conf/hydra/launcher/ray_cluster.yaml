# A Ray cluster that is already running, whose nodes share the working directory.
defaults:
  - ray

ray:
  init:
    address: ${oc.env:RAY_ADDRESS,auto}
    object_store_memory: null  # the launcher would set one, which a running cluster refuses
  remote:
    num_cpus: 1
    # 1 for device=cuda. Not for auto, which would wait forever on a cluster that has no GPU.
    num_gpus: ${gpus_for:${oc.select:device,auto}}
    max_retries: 3  # after a worker or a node dies
