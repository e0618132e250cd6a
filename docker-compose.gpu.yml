# docker compose -f docker-compose.yml -f docker-compose.gpu.yml up --scale client=4
# This is a separate file because a GPU reservation fails on a host without a GPU.

x-cuda: &cuda
  image: fedids:0.1.0-cuda

services:
  results:
    <<: *cuda
    build:
      args:
        TORCH_INDEX: https://pypi.org/simple
  prepare: *cuda
  server: *cuda
  watch: *cuda
  client:
    <<: *cuda
    environment:
      - FEDIDS_DEVICE=cuda
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}
