- devicematch: ^snd$
  nummaxdevices: 20
