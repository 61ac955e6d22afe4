# In the format of NVIDIA's device plugin.
version: v1
flags:
  migStrategy: mixed
  failOnInitError: true
  nvidiaDriverRoot: "/"
  gdsEnabled: false
  mofedEnabled: true
  plugin:
    passDeviceSpecs: false
    deviceListStrategy: envvar
    deviceIDStrategy: uuid
  gfd:
    sleepInterval: 60s
sharing:
  timeSlicing:
    renameByDefault: true
    failRequestsGreaterThanOne: true
    resources:
      - name: nvidia.com/gpu
        replicas: 3
      - name: mig-1g.6gb
        replicas: 2
