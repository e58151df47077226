"""The daemon's Prometheus metrics."""

import functools
from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from hwgen_host.driver import Driver

_LATENCY_BUCKETS = [0.0005 * 2**power for power in range(16)]


class DaemonMetrics:
    def __init__(self, driver: Driver) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_DriverCollector(driver))
        counter = functools.partial(Counter, registry=registry)
        gauge = functools.partial(Gauge, registry=registry)
        requests = counter("hwgen_requests", "Inference requests, by HTTP status", ["status"])
        self._get_status_counter = functools.cache(requests.labels)
        self.request_seconds = Histogram(
            "hwgen_request_seconds", "Request latency", buckets=_LATENCY_BUCKETS, registry=registry
        )
        self.samples = counter("hwgen_samples", "Samples scored")
        self.batches = counter("hwgen_batches", "Batches formed from small requests")
        self.model_swaps = counter("hwgen_model_swaps", "Models swapped in")
        self.queued_requests = gauge("hwgen_queued_requests", "Requests waiting or running")
        self.buffered_bytes = gauge("hwgen_buffered_bytes", "Bytes of requests and responses")
        self.open_sequences = gauge("hwgen_open_sequences", "Sequences that have not ended")
        self.ready = gauge("hwgen_ready", "Whether the daemon accepts inference requests")

    def count_request(self, status: int) -> None:
        self._get_status_counter(status).inc()


class _DriverCollector(Collector):
    def __init__(self, driver: Driver) -> None:
        self._driver = driver

    def collect(self) -> Iterator[Metric]:
        counters, repair = self._driver.counters, self._driver.last_repair
        for name, description, total in (
            ("card_resets", "Device resets after a failure", counters.resets),
            ("memory_errors", "Uncorrected memory errors detected", counters.memory_errors),
            ("corrected_errors", "Memory errors that ECC corrected", counters.corrected_errors),
            ("self_tests", "Self-tests completed", counters.self_tests),
            ("calibrations", "Calibrations for a new fault map", counters.calibrations),
            ("loads", "Loads of the device's memories", counters.loads),
            ("load_seconds", "Time spent on loads", counters.load_seconds),
        ):
            yield CounterMetricFamily(f"hwgen_{name}", description, total)
        yield GaugeMetricFamily(
            "hwgen_repairing", "Whether a repair is due or running", self._driver.needs_repair
        )
        if repair is None:
            return
        for name, description, value in (
            ("faults", "Faulty parameters in the last self-test", repair.fault_count),
            ("stuck_cells", "Stuck memory cells in the last self-test", repair.stuck_cell_count),
            ("self_test_seconds", "Duration of the last self-test", repair.test_seconds),
            ("calibration_seconds", "Duration of the last calibration", repair.calibration_seconds),
        ):
            yield GaugeMetricFamily(f"hwgen_{name}", description, value)
