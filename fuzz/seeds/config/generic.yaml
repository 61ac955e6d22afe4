domain: squat.ai
devices:
  - name: fuse
    groups:
      - count: 10
        paths:
          - path: /dev/fuse
  - name: capture
    groups:
      - paths:
          - path: /dev/snd/controlC0
            mountPath: /dev/snd/controlC1
          - path: /dev/snd/pcm*
            optional: true
  - name: ch340
    groups:
      - usb:
          - vendor: "1a86"
            product: "7523"
