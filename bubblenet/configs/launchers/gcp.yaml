# An on-demand head node, and up to four single-GPU spot nodes that the autoscaler starts.
# Use it with --out /mnt/shared/DIRECTORY, on a Filestore share.
cluster_name: bubblenet
auth_mode: token
max_workers: 4
idle_timeout_minutes: 5

provider:
  type: gcp
  project_id: CHANGE-ME
  region: us-central1
  availability_zone: us-central1-a

auth:
  ssh_user: ubuntu

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0} # Reserves its CPUs for the driver.
    node_config:
      machineType: n2-standard-8
      disks:
        - boot: true
          autoDelete: true
          initializeParams:
            diskSizeGb: 200
            # Ubuntu 24.04 with NVIDIA's driver.
            sourceImage: &image projects/CHANGE-ME/global/images/family/CHANGE-ME
  gpu:
    min_workers: 0
    max_workers: 4
    resources: {CPU: 4, GPU: 1}
    node_config:
      machineType: g2-standard-4
      disks:
        - boot: true
          autoDelete: true
          initializeParams: {diskSizeGb: 200, sourceImage: *image}
      scheduling: {provisioningModel: SPOT, onHostMaintenance: TERMINATE}

file_mounts:
  ~/bubblenet-wheel: dist # From: pip wheel --no-deps --wheel-dir dist CHECKOUT

setup_commands:
  - sudo apt-get -qq -o DPkg::Lock::Timeout=600 update
  - sudo apt-get -qq -o DPkg::Lock::Timeout=600 install python3-venv nfs-common
  - sudo mkdir -p /mnt/shared
  - mountpoint -q /mnt/shared || sudo mount FILESTORE-ADDRESS:/SHARE /mnt/shared # Change these.
  - sudo chown "$USER" /mnt/shared
  - python3 -m venv ~/bubblenet-env
  - ~/bubblenet-env/bin/pip install --quiet "$(ls ~/bubblenet-wheel/bubblenet-*.whl)[all]"
  - grep -q bubblenet-env ~/.bashrc || echo '. ~/bubblenet-env/bin/activate' >> ~/.bashrc

head_setup_commands:
  - ~/bubblenet-env/bin/pip install --quiet google-api-python-client cryptography

head_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --head --port=6379 --dashboard-host=127.0.0.1 --disable-usage-stats
    --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ulimit -n 65536; ray start --address=$RAY_HEAD_IP:6379
