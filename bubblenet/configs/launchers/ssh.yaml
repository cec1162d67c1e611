# On-premises machines that you can reach over SSH. Each needs Python 3.11 or newer, and rsync.
# `ray up ssh.yaml` first kills every Ray process that your user has on them.
cluster_name: bubblenet
auth_mode: token

provider:
  type: local
  head_ip: 192.0.2.1 # Change these.
  worker_ips: [192.0.2.2, 192.0.2.3]

auth:
  ssh_user: ubuntu
  ssh_private_key: ~/.ssh/bubblenet # Use a dedicated key: Ray copies it to the head node.

file_mounts:
  ~/bubblenet-wheel: dist # From: pip wheel --no-deps --wheel-dir dist CHECKOUT

setup_commands:
  - python3 -m venv ~/bubblenet-env
  - ~/bubblenet-env/bin/pip install --quiet "$(ls ~/bubblenet-wheel/bubblenet-*.whl)[all]"
  - grep -q bubblenet-env ~/.bashrc || echo '. ~/bubblenet-env/bin/activate' >> ~/.bashrc

head_start_ray_commands:
  - ray stop
  # Autoscaler v2 counts the head node as a worker, and so omits one machine.
  - RAY_enable_autoscaler_v2=0 ray start --head --port=6379 --dashboard-host=127.0.0.1
    --disable-usage-stats --autoscaling-config=~/ray_bootstrap_config.yaml

worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
