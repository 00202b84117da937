# Gives the worker every GPU, on which it takes one job each:
#   docker compose -f deploy/compose.yaml -f deploy/compose.gpu.yaml up --build
services:
  worker:
    shm_size: 8gb
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]
