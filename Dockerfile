# One image for the API and the workers, on a GPU or a CPU. torch's wheels bring CUDA with them,
# and the NVIDIA container toolkit brings the driver.
ARG BASE=python:3.14-slim-trixie

FROM ${BASE} AS build
ENV PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1
WORKDIR /source
# The dependencies come first, so that a change of code does not download them again.
COPY pyproject.toml ./
RUN python -m venv /opt/qatforge \
    && python -c 'import tomllib; project = tomllib.load(open("pyproject.toml", "rb"))["project"]; \
extras = project["optional-dependencies"]; \
requirements = project["dependencies"] + extras["train"] + extras["server"]; \
print(*(name for name in requirements if not name.startswith("qatforge")), sep="\n")' > /requirements.txt \
    && /opt/qatforge/bin/pip install -r /requirements.txt
COPY . .
RUN /opt/qatforge/bin/pip install --no-deps --prefix /package .

FROM ${BASE}
# Triton compiles a small launcher in C when a kernel first runs. tini reaps what a killed job leaves.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc libc6-dev tini \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --home-dir /data --create-home qatforge
COPY --from=build /opt/qatforge /opt/qatforge
COPY --from=build /package /opt/qatforge
ENV PATH=/opt/qatforge/bin:$PATH \
    QATFORGE_HOME=/data \
    HF_HOME=/data/hub \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /data
VOLUME /data
EXPOSE 8000
HEALTHCHECK --interval=15s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["tini", "--", "qatforge"]
CMD ["serve", "--host", "0.0.0.0"]
