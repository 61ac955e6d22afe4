- devicematch: ^snd$
  nummaxdevices: 20
- devicematch: ^tty(USB|ACM)[0-9]+$
  nummaxdevices: 1
- devicematch: net/tun  # unanchored
  nummaxdevices: 300
- devicematch: nvidia-gpu
  nummaxdevices: 2
