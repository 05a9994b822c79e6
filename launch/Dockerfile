# From the checkout:  docker build -f launch/Dockerfile -t accel-trainer .
# This image has not been built, and has not run on a cluster.
FROM python:3.11-slim

# torch's wheels bring CUDA with them. torch.compile needs a compiler.
RUN apt-get update && apt-get install --yes --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/accel_trainer
COPY pyproject.toml README.md LICENSE constraints.txt ./
COPY accel_trainer accel_trainer
COPY recipes recipes
COPY launch launch
# The versions that CI tests, on this Python.
RUN pip install --no-cache-dir --constraint constraints.txt '.[all]'

RUN useradd --create-home --uid 1000 trainer
USER 1000
ENTRYPOINT ["launch/node.sh"]
CMD ["lm", "--help"]
