# An on-demand head node, and up to four single-GPU spot nodes that the autoscaler starts.
# Use it with --out s3://BUCKET/PREFIX.
cluster_name: bubblenet
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: aws
  region: us-east-1
  cache_stopped_nodes: false # A stopped node would keep its copy of the scans.

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # Reserves its CPUs for the driver.
    node_config:
      InstanceType: m6i.2xlarge
      ImageId: &image ami-CHANGE-ME # Ubuntu 24.04 with NVIDIA's driver, in your region.
      BlockDeviceMappings: &disks
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 200, Encrypted: true}}
      IamInstanceProfile: {Name: bubblenet-head} # Bucket, EC2 and iam:PassRole permissions.
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      InstanceType: g5.xlarge
      ImageId: *image
      BlockDeviceMappings: *disks
      InstanceMarketOptions: {MarketType: spot}
      IamInstanceProfile: {Name: bubblenet-worker} # Needs access to the bucket.

file_mounts:
  ~/bubblenet-wheel: dist # From: pip wheel --no-deps --wheel-dir dist CHECKOUT

setup_commands:
  - sudo apt-get -qq -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -qq -o DPkg::Lock::Timeout=600 install python3-venv
  - python3 -m venv ~/bubblenet-env
  - ~/bubblenet-env/bin/pip install --quiet "$(ls ~/bubblenet-wheel/bubblenet-*.whl)[all]" boto3
  - grep -q bubblenet-env ~/.bashrc || echo '. ~/bubblenet-env/bin/activate' >> ~/.bashrc

head_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
