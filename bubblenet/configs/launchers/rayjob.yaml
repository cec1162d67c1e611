# For KubeRay 1.7: a head pod, and one to four single-GPU worker pods.
# Submit the run with `bubblenet submit`. In the other modes KubeRay's operator polls the
# dashboard, which would then have to listen beyond loopback.
apiVersion: ray.io/v1
kind: RayJob
metadata:
  name: bubblenet
spec:
  submissionMode: InteractiveMode
  rayClusterSpec:
    rayVersion: 2.61.0
    enableInTreeAutoscaling: true
    authOptions:
      mode: token
      secretName: bubblenet-token # With the key auth_token.
    headGroupSpec:
      rayStartParams:
        dashboard-host: 127.0.0.1
        num-cpus: "0" # Reserves its CPUs for the driver.
        disable-usage-stats: "true"
      template:
        spec:
          containers:
            - name: head
              image: &image CHANGE-ME # Any image with bash, wget and: pip install "bubblenet.whl[all]"
              resources:
                limits: {cpu: "4", memory: 16Gi}
              volumeMounts: &mounts
                - {name: shared, mountPath: /mnt/shared}
          volumes: &volumes
            - name: shared
              persistentVolumeClaim: {claimName: CHANGE-ME} # It must be ReadWriteMany.
    workerGroupSpecs:
      - groupName: gpu
        replicas: 1
        minReplicas: 1 # A run must fit the running pods at its start, and then scales up.
        maxReplicas: 4
        rayStartParams: {}
        template:
          spec:
            containers:
              - name: worker
                image: *image
                resources:
                  limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: "1"}
                volumeMounts: *mounts
            volumes: *volumes
