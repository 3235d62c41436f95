"""The Prometheus metrics that /metrics reports."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector


class Metrics:
    def __init__(self) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "tputrain_requests", "Requests answered.", ["route", "code"], registry=registry
        )
        self.request_seconds = Histogram(
            "tputrain_request_seconds",
            "Time from a request's headers to its response.",
            ["route"],
            registry=registry,
        )
        self.batch_size = Histogram(
            "tputrain_batch_size",
            "Images in each batch.",
            buckets=[2**power for power in range(9)],
            registry=registry,
        )
        self.batch_seconds = Histogram(
            "tputrain_batch_seconds", "The model's time for a batch.", registry=registry
        )
        self.uploads = Gauge(
            "tputrain_uploads", "Request bodies that are arriving.", registry=registry
        )
        self.spool_bytes = Gauge(
            "tputrain_spool_bytes",
            "Size of the bodies that are arriving or waiting.",
            registry=registry,
        )
        self.queue = Gauge(
            "tputrain_queue_images", "Images that wait for an answer.", registry=registry
        )
        self.buffer_bytes = Gauge(
            "tputrain_buffer_bytes",
            "Size of the bodies that are being answered.",
            registry=registry,
        )
        self.version = Gauge("tputrain_model_version", "The version served.", registry=registry)
