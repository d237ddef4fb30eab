apiVersion: v1
kind: ConfigMap
---
apiVersion: kubeflow.org/v1
kind: PyTorchJob
spec:
  runPolicy:
    activeDeadlineSeconds: 7200
  elasticPolicy:
    maxRestarts: 5
  pytorchReplicaSpecs:
    Master:
      replicas: 1
    Worker:
      replicas: 3
      restartPolicy: Never
      template:
        spec:
          volumes:
            - name: shm
              emptyDir: {medium: Memory, sizeLimit: 16Gi}
          containers:
            - name: pytorch
              command: [bash, -c]
              args:
                - torchrun train.py --ddp_timeout $(TIMEOUT)
              env:
                - {name: TIMEOUT, value: "3600"}
                - {name: NCCL_IB_DISABLE, value: "1"}
              resources:
                limits:
                  nvidia.com/gpu: 4
              volumeMounts:
                - {name: shm, mountPath: /dev/shm}
