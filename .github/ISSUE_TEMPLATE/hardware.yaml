name: A bug, or a result from hardware
description: Send a capture of the node. One from a node on which all is well helps too.
body:
  - type: textarea
    id: what
    attributes:
      label: What did you expect, and what happened?
      description: If all is well, just say so.
    validations:
      required: true
  - type: input
    id: hardware
    attributes:
      label: The machine and its cards
      placeholder: Four A100 PCIe, bridged in pairs
    validations:
      required: true
  - type: textarea
    id: capture
    attributes:
      label: The capture
      description: |
        Run `kubectl linkmap capture NODE`, or `linkmap-plugin capture` on the node itself, and drop the archive here.
        For Intel's and AMD's cards, only the second can compare linkmap with the vendor's tool.

        The archive has no credentials. It does name the node, its pods and the cards' serial numbers, so read its `CONTENTS.txt` first.
        If you cannot share it, paste its `versions.json` and `plugin/verify.txt`.
    validations:
      required: true
  - type: textarea
    id: logs
    attributes:
      label: Logs
      description: The capture has none, so paste any lines of linkmap's pods that seem to matter.
      render: text
