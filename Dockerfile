# The image of the head and the workers on Kubernetes. Build your own on top of it, with the
# libraries and weights that your applications need; `miniserve deploy` brings their code.
FROM python:3.12-slim AS build
# Some dependencies have no wheel for some platforms.
RUN apt-get update && apt-get install -y --no-install-recommends gcc libc6-dev
COPY . /src
RUN python -m venv /opt/miniserve && /opt/miniserve/bin/pip install --no-cache-dir "/src[kubernetes]"

FROM python:3.12-slim
RUN useradd --create-home --uid 1000 miniserve
COPY --from=build --chown=1000:1000 /opt/miniserve /opt/miniserve
ENV PATH=/opt/miniserve/bin:$PATH PYTHONUNBUFFERED=1
USER 1000
WORKDIR /home/miniserve
EXPOSE 8000 8265
ENTRYPOINT ["miniserve"]
CMD ["start", "--host", "0.0.0.0"]
