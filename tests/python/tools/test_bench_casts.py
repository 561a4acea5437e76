"""`octavo bench quantize` and `codec`: checks, cases and tables. Nothing here asserts a speed."""

import json
import math
import pickle
import sys
from functools import partial

import pytest
import torch
from rich.console import Console

import octavo
from octavo._tools.bench import cast_reference
from octavo._tools.bench.cast_reference import check_dequantized, check_quantized, check_rounded
from octavo._tools.bench.compiling import run_in_workers
from octavo._tools.bench.document import suite_json
from octavo._tools.bench.results import Result, Timing
from octavo._tools.bench.suite import WrongResultError
from octavo._tools.bench.suites import SUITES
from octavo._tools.bench.suites.codec import check_decoded, check_encoded
from octavo._tools.bench.tables import series_tables
from octavo._tools.bench.timers import WallClock
from test_bench import run

GPU = torch.device("cuda")
GRANULARITIES = ["tensor", "row", "column", (1, 128), (128, 1), (128, 128)]


def flip_last_bit(tensor):
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32}[tensor.itemsize]
    tensor.view(bits)[(-1,) * tensor.dim()] ^= 1


class TestChecks:
    @pytest.fixture
    def x(self, device, monkeypatch):
        """Of several slabs, whose edges cut through tiles."""
        monkeypatch.setattr(cast_reference, "_SLAB_ELEMENTS", 10_000)
        return torch.randn(300, 131, dtype=torch.bfloat16, device=device)

    @pytest.mark.parametrize("granularity", GRANULARITIES)
    @pytest.mark.parametrize("part", ["data", "scale"])
    def test_one_wrong_bit_fails_quantize(self, x, granularity, part):
        q = octavo.quantize(x, granularity)
        check_quantized(x, q.data, q.scale, granularity=granularity)
        flip_last_bit(getattr(q, part))
        with pytest.raises(WrongResultError, match=part):
            check_quantized(x, q.data, q.scale, granularity=granularity)

    @pytest.mark.parametrize("granularity", GRANULARITIES)
    def test_one_wrong_bit_fails_dequantize(self, x, granularity):
        q = octavo.quantize(x, granularity)
        values = q.dequantize(x.dtype)
        check_dequantized(q, values, dtype=x.dtype)
        flip_last_bit(values)
        with pytest.raises(WrongResultError, match=r"values\[299, 130\]"):
            check_dequantized(q, values, dtype=x.dtype)

    @pytest.mark.parametrize("byte", [130, 131, 132, 139], ids=["code", "pad", "scale", "zeros"])
    def test_one_wrong_bit_fails_encode(self, x, byte):
        payload = octavo.codec.encode(x)
        check_encoded(x, payload)
        payload[-1, byte] ^= 1
        with pytest.raises(WrongResultError, match=rf"payload\[299, {byte}\]"):
            check_encoded(x, payload)

    def test_one_wrong_bit_fails_decode(self, x):
        payload = octavo.codec.encode(x)
        values = octavo.codec.decode(payload)
        check_decoded(payload, values, dtype=torch.float32)
        flip_last_bit(values)
        with pytest.raises(WrongResultError, match=r"values\[299, 131\]"):
            check_decoded(payload, values, dtype=torch.float32)

    def test_a_peer_has_to_be_close_and_has_to_transpose(self, x):
        codes = x.to(torch.float8_e4m3fn)
        check_rounded(x, codes)
        with pytest.raises(WrongResultError, match="row-major"):
            check_rounded(x.mT, codes.mT)
        codes.view(torch.uint8)[-1, -1] = 0x7F
        with pytest.raises(WrongResultError, match="rounding"):
            check_rounded(x, codes)

    def test_the_wall_clock_poisons_outputs(self, x):
        (unwritten,) = WallClock([lambda: (torch.empty_like(x),)]).outputs()
        assert unwritten.isnan().all()
        assert not torch.are_deterministic_algorithms_enabled()


class TestWorkers:
    @pytest.mark.parametrize(("suite", "count"), [("quantize", 52 + 2), ("model", 2 * 4)])
    def test_jobs_can_be_sent_to_them(self, suite, count):
        cases = [case for series in SUITES[suite].series for case in series.plan([], GPU)]
        jobs = [job for case in cases for each in case.contenders for job in each.precompilations]
        assert len(pickle.loads(pickle.dumps(jobs))) == count

    def test_a_failing_job_stops_no_other(self, tmp_path, monkeypatch):
        monkeypatch.setattr("os.sched_getaffinity", lambda _: {0, 1})
        paths = [tmp_path / str(index) for index in range(5)]
        failing = partial(int, "no number")
        run_in_workers([failing, failing, *(path.touch for path in paths)], 3)
        assert all(path.exists() for path in paths)


def test_the_worst_share_is_of_large_shapes_alone():
    suite = SUITES["codec"]
    series = suite.series[0]
    shares = {(32, 32): 0.01, (8192, 4096): 0.9, (10240, 10240): 0.95}
    results = []
    for case in series.plan(list(shares), GPU):
        timing = Timing([case.work / (shares[case.shape] * 3000e9)] * 2, {})
        results.append(Result(case, {each.name: timing for each in case.contenders}, {}))

    document = suite_json(suite, [(series, results)], 3000)
    assert [share["worst"] for share in document["shares"]] == pytest.approx([0.9, 0.9])
    console = Console(width=80)
    with console.capture() as capture:
        console.print(next(series_tables(suite, series, results, 3000)))
    lines = {line.split()[0]: line for line in capture.get().splitlines()}
    assert lines["10240,10240"].count("95.0%") == lines["worst"].count("90.0%") == 3


class TestCommand:
    @pytest.fixture(autouse=True)
    def small_ceiling_and_no_torchao(self, monkeypatch, uninstall):
        command = sys.modules["octavo._tools.cli.bench"]
        small_ceiling = partial(command.measure_ceiling, elements=2**24)
        monkeypatch.setattr(command, "measure_ceiling", small_ceiling)
        uninstall("torchao")

    def cases(self, suite, shape, device):
        outcome = run(suite, "--shape", shape, "--device", device, "--json")
        assert outcome.exit_code == 0, outcome.stderr
        cases = json.loads(outcome.stdout)["suites"][suite]["cases"]
        assert all(case["left_out"].keys() <= {"torchao"} for case in cases)
        return cases

    @pytest.mark.parametrize(
        ("suite", "shape", "series", "moved_bytes"),
        [
            ("quantize", "130,259", {"rows", "granularities", "gradient"}, 130 * (259 * 3 + 4)),
            ("quantize", "3,130,17", {"experts"}, 3 * 17 * (130 * 3 + 4)),
            ("codec", "130,259", {"rows", "eager"}, 130 * (259 * 2 + 260 + 8)),
        ],
    )
    def test_counts_each_byte_once(self, device, suite, shape, series, moved_bytes):
        cases = self.cases(suite, shape, device)
        assert {case["series"] for case in cases} == series
        assert cases[0]["dtype"] == "bfloat16"
        for timing in cases[0]["timings"].values():
            assert math.isclose(timing["rate"] * 1e9 * timing["median_seconds"], moved_bytes)
            assert (timing["share_of_ceiling"] is None) == (device == "cpu")

    @pytest.mark.parametrize("suite", ["quantize", "codec"])
    def test_takes_one_element(self, suite):
        assert self.cases(suite, "1,1", "cpu")

    def test_a_wrong_payload_fails_the_run(self, monkeypatch):
        monkeypatch.setattr(octavo.codec, "encode", partial(octavo.codec.encode, backward=True))
        outcome = run("codec", "--device", "cpu")
        assert outcome.exit_code == 1
        assert "octavo encode at 32,32 bfloat16: wrong result" in outcome.stderr.splitlines()[-1]
