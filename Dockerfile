# An image that runs `tputrain serve`. docs/server.md shows how to use it.
FROM python:3.11-slim

WORKDIR /opt/tputrain
COPY . .
RUN pip install --no-cache-dir --constraint constraints/current.txt '.[serve,onnx]'

RUN useradd --create-home --uid 10001 tputrain
# A number, since Kubernetes cannot tell from a name that the user is not root.
USER 10001
WORKDIR /home/tputrain

ENV PORT=8080
EXPOSE 8080
# The container's own loopback address cannot be reached from outside it.
ENTRYPOINT ["tputrain", "serve", "--host=0.0.0.0"]
