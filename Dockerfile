# Training on GPUs:
#   docker build --tag mask-rcnn .
#   docker run --gpus all --volume "$PWD:/work" mask-rcnn mrcnn doctor
# For another row from tf2.15 on, add --build-arg ROW=tf2.19 --build-arg PYTHON=3.12
ARG PYTHON=3.13

# Only a Python. .ci/matrix mounts the wheel and the tests, and .ci/row installs them.
FROM python:${PYTHON}-slim-bookworm AS test

# CUDA and cuDNN come as wheels, so the host needs only NVIDIA's driver and container toolkit.
FROM test AS gpu
ARG ROW=tf2.22
COPY locks/${ROW}.txt /tmp/lock.txt
RUN pip install --no-cache-dir --requirement /tmp/lock.txt 'tensorflow[and-cuda]' && pip show --quiet nvidia-cudnn-cu12
COPY pyproject.toml setup.py README.md LICENSE /tmp/source/
COPY mrcnn /tmp/source/mrcnn
RUN pip install --no-cache-dir --constraint /tmp/lock.txt /tmp/source
WORKDIR /work
CMD ["mrcnn", "doctor"]
