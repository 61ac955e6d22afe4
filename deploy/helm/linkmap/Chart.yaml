apiVersion: v2
name: linkmap
description: Hands out the best-linked accelerators, and labels nodes by their links
type: application
version: 0.3.0
appVersion: 0.3.0
kubeVersion: ">=1.26.0-0"
