# docker build -t fedids:0.1.0 .                           server and client, on the CPU
# docker build -t fedids:0.1.0-sensor --target sensor .    `fedids detect`, without torch
# docker build -t fedids:0.1.0-cuda --build-arg TORCH_INDEX=https://pypi.org/simple .
FROM python:3.14-slim AS base
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_ROOT_USER_ACTION=ignore
RUN pip install --quiet 'pip>=26.2'

FROM base AS build
WORKDIR /source
COPY . .
RUN pip wheel --quiet --build-constraint constraints.txt --no-deps --wheel-dir /wheel .

# Libraries have layers of their own, which a change to the code does not rebuild.
FROM base AS libraries
COPY pyproject.toml constraints.txt /lists/
RUN pip install --quiet --constraint /lists/constraints.txt --group /lists/pyproject.toml:sensor \
    && useradd --uid 10001 --user-group --home-dir /tmp fedids \
    && install -d -o fedids -g fedids /state /sites /handover /invitation
# Docker gives no capability to a user other than root, except through a file. The capture socket is
# opened by this copy of Python, which has CAP_NET_RAW (bit 13) where the container does.
RUN python -c "import os, shutil, struct, sys; \
copy = shutil.copy(sys.executable, os.path.realpath(sys.executable) + '-capture'); \
os.setxattr(copy, 'security.capability', struct.pack('<5I', 0x02000001, 1 << 13, 0, 0, 0))"
ENV ORT_DISABLE_TELEMETRY=1 PYTHONUNBUFFERED=1
WORKDIR /state
ENTRYPOINT ["fedids"]
CMD ["--help"]

FROM libraries AS sensor
COPY --from=build /wheel /wheel
RUN pip install --quiet --no-deps /wheel/*.whl
USER 10001:10001

FROM libraries AS torch
# PyPI's torch brings CUDA, gigabytes of it. Its own index has a build for the CPU alone.
ARG TORCH_INDEX=https://download.pytorch.org/whl/cpu
RUN pip install --quiet --constraint /lists/constraints.txt --no-deps --index-url "$TORCH_INDEX" torch \
    && touch /lists/README.md \
    && pip install --quiet --constraint /lists/constraints.txt --only-deps /lists \
    && cd /usr/local/lib/python3.14/site-packages \
    && tar -czf /lists/headers.tgz --remove-files torch/include \
    && rm -rf torch/test \
    && find torch/bin -type f ! -name torch_shm_manager -delete \
    && find matplotlib networkx pandas scipy sklearn sympy -type d -name tests -prune -exec rm -r {} +

# The presets' training steps. The image gets them without the compiler.
FROM torch AS steps
RUN command -v g++ || { apt-get update -qq && apt-get install -qq --no-install-recommends g++; }
COPY --from=build /wheel /wheel
RUN tar -xzf /lists/headers.tgz -C /usr/local/lib/python3.14/site-packages \
    && pip install --quiet --no-deps /wheel/*.whl \
    && python -m fedids_common.training.install

FROM torch AS full
COPY --from=build /wheel /wheel
RUN pip install --quiet --no-deps /wheel/*.whl
COPY --from=steps /usr/local/share/fedids /usr/local/share/fedids
USER 10001:10001
