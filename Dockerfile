# Training on GPUs:
#   docker build --tag mask-rcnn .
#   docker run --gpus all --shm-size=1g --ulimit memlock=-1 --volume "$PWD:/work" mask-rcnn mrcnn doctor
# NCCL needs more shared and pinned memory than Docker gives by default.
# Serving on a CPU:
#   docker build --target serve --tag mask-rcnn-serve .
#   docker run --init --publish 127.0.0.1:8000:8000 --volume "$PWD:/work:ro" mask-rcnn-serve best.h5 --allow-host localhost
# Serving an exported model, without TensorFlow. `--entrypoint mrcnn` runs detect or evaluate instead:
#   docker build --target runtime --tag mask-rcnn-runtime .
#   docker run --init --publish 127.0.0.1:8000:8000 --volume "$PWD:/work:ro" mask-rcnn-runtime model.onnx --allow-host localhost
# For another combination from tf2.15 on, add --build-arg COMBINATION=tf2.19 --build-arg PYTHON=3.12
ARG PYTHON=3.13
ARG COMBINATION=tf2.22

# This stage has only Python. .ci/matrix mounts the wheel and the tests, and .ci/in-container installs them.
FROM python:${PYTHON}-slim-bookworm AS test

FROM test AS serve
ARG COMBINATION
COPY locks/${COMBINATION}.txt /tmp/lock.txt
RUN pip install --no-cache-dir --requirement /tmp/lock.txt
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY mrcnn /tmp/source/mrcnn
RUN pip install --no-cache-dir --constraint /tmp/lock.txt '/tmp/source[serve]' && useradd mrcnn
USER mrcnn
# /tmp is writable, whichever --user runs the container.
ENV HOME=/tmp
WORKDIR /work
EXPOSE 8000
# The container's own localhost cannot be reached from outside it. --publish decides who may connect.
ENTRYPOINT ["mrcnn", "serve", "--host", "0.0.0.0"]

FROM test AS runtime
COPY locks/runtime.txt /tmp/lock.txt
RUN pip install --no-cache-dir --requirement /tmp/lock.txt
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY mrcnn /tmp/source/mrcnn
RUN pip install --no-cache-dir --no-deps /tmp/source && useradd mrcnn
USER mrcnn
ENV HOME=/tmp
WORKDIR /work
EXPOSE 8000
ENTRYPOINT ["mrcnn", "serve", "--host", "0.0.0.0"]

# CUDA and cuDNN come as wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM test AS gpu
ARG COMBINATION
COPY locks/${COMBINATION}.txt /tmp/lock.txt
# These are the gpu extra's requirements. pip show fails for a combination whose TensorFlow has no and-cuda extra.
RUN pip install --no-cache-dir --requirement /tmp/lock.txt 'tensorflow[and-cuda]' 'nvidia-cudnn-cu12<9.11' \
    && pip show --quiet nvidia-nccl-cu12
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY mrcnn /tmp/source/mrcnn
RUN pip install --no-cache-dir --constraint /tmp/lock.txt '/tmp/source[serve,video]'
WORKDIR /work
CMD ["mrcnn", "doctor"]
