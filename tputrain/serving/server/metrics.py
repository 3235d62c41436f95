"""What the server tells Prometheus."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tputrain_requests", "Requests answered.", ["route", "code"], registry=registry
        )
        self.request_seconds = Histogram(
            "tputrain_request_seconds", "From headers to answer.", ["route"], registry=registry
        )
        self.batch_size = Histogram(
            "tputrain_batch_size",
            "Images that the model ran together.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.batch_seconds = Histogram(
            "tputrain_batch_seconds", "The model's time for a batch.", registry=registry
        )
        self.uploads = Gauge("tputrain_uploads", "Bodies that are arriving.", registry=registry)
        self.spool_bytes = Gauge(
            "tputrain_spool_bytes", "Of bodies that are arriving or waiting.", registry=registry
        )
        self.queue = Gauge("tputrain_queue_images", "Arrived, not answered.", registry=registry)
        self.buffer_bytes = Gauge(
            "tputrain_buffer_bytes", "Of bodies that are being answered.", registry=registry
        )
        self.version = Gauge("tputrain_model_version", "The version served.", registry=registry)
