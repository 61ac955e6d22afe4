# The demo's eight imaginary devices, through DRA. Needs Kubernetes 1.34, and a container runtime with CDI.
sources:
  - {source: file, file: demo.json, name: example.com/accel, api: dra}
