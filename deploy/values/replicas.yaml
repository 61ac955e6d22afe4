# Up to four pods on each card.
sources:
  - source: intel
    monitoring: split
    share: {replicas: 4, policy: spread}
