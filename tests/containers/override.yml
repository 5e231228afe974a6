# A stack of the user's own may hold the ports. The limits show what a server's defaults follow.
services:
  calibfeed:
    ports: !reset []
    mem_limit: 1536m
    cpus: 1
  replica-1:
    ports: !reset []
    restart: "no"
  replica-2:
    ports: !reset []
    restart: "no"
