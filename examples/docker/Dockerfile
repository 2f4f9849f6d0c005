# An image of an application, for `docker run` and for `miniserve manifests --config`.
# First build the base image in the root of this repository: docker build -t miniserve .
FROM miniserve

COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt

# The head looks for the modules of serve.yaml in the working folder.
WORKDIR /app
COPY --chown=1000:1000 . .
CMD ["start", "--config", "serve.yaml", "--host", "0.0.0.0"]
