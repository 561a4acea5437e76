"""`octavo bench`: its checks, its method and its output. Nothing here asserts a speed."""

import itertools
import json
import math
import statistics
import time
import weakref

import pytest
import torch
import typer
from typer.testing import CliRunner

import octavo
from octavo._tools.bench.ceiling import CAST, measure_ceiling
from octavo._tools.bench.harness import ROUNDS, OctavoFailedError, measure
from octavo._tools.bench.reference import check_close, check_product
from octavo._tools.bench.results import Timing
from octavo._tools.bench.suite import Case, Contender, Trial, WrongResultError
from octavo._tools.bench.suites import gemm
from octavo._tools.bench.tables import ceiling_line
from octavo._tools.bench.timers import GraphReplay, WallClock, input_sets
from octavo._tools.cli.bench import bench

CPU = torch.device("cpu")


def run(*arguments):
    app = typer.Typer(add_completion=False)
    app.command()(bench)
    return CliRunner().invoke(app, arguments, catch_exceptions=False)


@pytest.fixture
def no_ceiling(monkeypatch):
    """Makes the compiler fail, which also spares its start-up."""

    def broken_compile(*_, **__):
        raise RuntimeError("no compiler")

    monkeypatch.setattr(torch, "compile", broken_compile)


class TestCheck:
    @pytest.fixture
    def operands(self):
        return torch.randn(1000, 64), torch.randn(64, 96)

    def test_gives_the_signal_to_noise(self, operands):
        a, b = operands
        assert check_product("C", a @ b * 1.001, a, b, 40) == pytest.approx(60, abs=0.1)
        assert math.isfinite(check_product("C", a @ b, a, b, 40))

    @pytest.mark.parametrize("value", [math.nan, math.inf])
    def test_fails_on_any_element_that_is_not_finite(self, operands, value):
        a, b = operands
        result = a @ b
        result[1, 2] = value
        with pytest.raises(WrongResultError, match="not finite"):
            check_product("C", result, a, b, 40)

    def test_names_one_wrong_element_in_the_last_row(self, operands):
        a, b = operands
        result = a @ b
        result[-1, -1] += 2
        with pytest.raises(WrongResultError, match=r"C\[999, 95\]"):
            check_product("C", result, a, b, 40)

    @pytest.mark.parametrize("first_row", range(0, 1000, 64))
    def test_sees_every_tile(self, operands, first_row):
        a, b = operands
        result = a @ b
        result[first_row : first_row + 64, 32:40] = 0
        with pytest.raises(WrongResultError):
            check_product("C", result, a, b, 40)

    def test_fails_on_a_small_error_everywhere(self, operands):
        a, b = operands
        with pytest.raises(WrongResultError, match=r"38\.4 dB"):
            check_product("C", a @ b * 1.012, a, b, 40)

    def test_fails_on_operands_of_zeros(self, operands):
        a, b = operands
        with pytest.raises(WrongResultError):
            check_product("C", a @ b * 0, a * 0, b, 40)


class TestCloseCheck:
    def test_gives_the_signal_to_noise(self):
        x = torch.randn(3, 100, 64)
        assert check_close("Y", x * 1.1, x, 10) == pytest.approx(20, abs=0.01)
        with pytest.raises(WrongResultError, match=r"20\.0 dB"):
            check_close("Y", x * 1.1, x, 21)

    @pytest.mark.parametrize(("value", "message"), [(0, "row 299 of Y"), (math.nan, "not finite")])
    def test_fails_on_one_wrong_row(self, value, message):
        x = torch.randn(3, 100, 64)
        result = x.clone()
        result[-1, -1] = value
        with pytest.raises(WrongResultError, match=message):
            check_close("Y", result, x, 10)


class Stage:
    """Contenders whose calls advance a clock by a known time, and are logged."""

    def __init__(self):
        self.now = 0.0
        self.log = []

    def contender(self, name, seconds, *, peer=False, sets=1, copies=1, wrong=False):
        def call():
            self.now += seconds
            self.log.append(name)
            return (torch.zeros(()),)

        def check(_):
            self.log.append(f"checked {name}")
            if wrong:
                raise WrongResultError("off by one")
            return {}

        return Contender(name, lambda: Trial([call] * sets, check, copies), peer)

    def measure(self, *contenders):
        return measure(Case((1, 2), 1, contenders), CPU, WallClock)


class TestHarness:
    @pytest.fixture
    def stage(self, monkeypatch):
        stage = Stage()
        monkeypatch.setattr(time, "perf_counter", lambda: stage.now)
        return stage

    def test_times_the_work_done_once(self, stage):
        result = stage.measure(
            stage.contender("ours", 1, sets=3), stage.contender("peer", 8, peer=True, copies=4)
        )
        assert result.timings["ours"].seconds == [1] * ROUNDS
        assert result.timings["peer"].seconds == [2] * ROUNDS
        assert result.ratio("ours", "peer") == 2

    def test_alternates_and_gives_each_the_same_load(self, stage):
        seconds = {"a": 1, "b": 2, "c": 4}
        stage.measure(*itertools.starmap(stage.contender, seconds.items()))
        # One entry for each second, so that a turn is four of them.
        timeline = [name for name in stage.log for _ in range(seconds.get(name, 0))]
        timeline = timeline[-ROUNDS * 12 :]
        turns = timeline[::4]
        assert timeline == [name for name in turns for _ in range(4)]
        rounds = {tuple(turns[start : start + 3]) for start in range(0, len(turns), 3)}
        assert rounds == set(itertools.permutations(seconds))

    def test_a_slow_turn_moves_neither_median_nor_spread(self):
        timing = Timing([9, 1000, 10, 8, 11], {})
        assert (timing.median, timing.spread) == (10, 0.2)

    def test_a_wrong_peer_is_reported_and_not_timed(self, stage):
        result = stage.measure(
            stage.contender("ours", 1), stage.contender("peer", 1, peer=True, wrong=True)
        )
        assert result.left_out == {"peer": "wrong result: off by one"}
        assert result.ratio("ours", "peer") is None
        assert "peer" not in stage.log[stage.log.index("checked peer") :]

    def test_a_wrong_result_of_ours_ends_the_run(self, stage):
        with pytest.raises(OctavoFailedError, match="ours at 1,2: wrong result: off by one"):
            stage.measure(stage.contender("ours", 1, wrong=True))
        assert stage.log[-1] == "checked ours"

    def test_frees_the_inputs(self, device):
        inputs = []

        def prepare():
            x = torch.randn(8, device=device)
            inputs.append(weakref.ref(x))
            return Trial([lambda: (x + 1,)], lambda _: {})

        case = Case((8,), 8, [Contender("ours", prepare)])
        result = measure(case, torch.device(device), GraphReplay)
        assert result.timings["ours"].median > 0
        assert inputs[0]() is None

    def test_carries_on_without_a_ceiling(self, no_ceiling):
        assert "no compiler" in ceiling_line(measure_ceiling(CPU, 16))


@pytest.mark.gpu
class TestGpu:
    def test_work_that_is_not_in_the_graph_leaves_poison(self):
        x = torch.ones(8, device="cuda")
        stale = x + 1
        fresh, unwritten = GraphReplay([lambda: (x + 1, stale)]).outputs()
        assert (fresh == 2).all()
        assert unwritten.isnan().all()

    def test_input_sets_exceed_the_cache(self):
        cache_bytes = torch.cuda.get_device_properties().L2_cache_size
        assert input_sets(2**21, torch.device("cuda")) * 2**21 > cache_bytes

    def test_ceiling(self):
        ceiling = measure_ceiling(torch.device("cuda"), 2**24)
        assert CAST in ceiling.timings, ceiling.left_out


@pytest.mark.usefixtures("no_ceiling")
class TestCommand:
    @pytest.fixture(autouse=True)
    def no_torchao(self, uninstall):
        uninstall("torchao")

    def test_json_follows_from_its_times(self, device):
        shapes = ["--shape", "32,128,512", "--shape", "48,128,512"]
        outcome = run("gemm", "linear", *shapes, "--device", device, "--json")
        assert outcome.exit_code == 0, outcome.stderr
        assert "geometric mean" in outcome.stderr
        document = json.loads(outcome.stdout)
        assert document["emulated"] == (device == "cpu")
        assert document["versions"]["octavo"] == octavo.__version__

        for name, products in ("gemm", 1), ("linear", 3):
            suite = document["suites"][name]
            for case in suite["cases"]:
                for timing in case["timings"].values():
                    operations = timing["rate"] * 1e12 * timing["median_seconds"]
                    assert operations == pytest.approx(products * 2 * math.prod(case["shape"]))
            for comparison in suite["comparisons"]:
                ours, peer = comparison["octavo"], comparison["peer"]
                cases = [case for case in suite["cases"] if case["series"] == comparison["series"]]
                if peer in cases[0]["left_out"]:
                    assert comparison["ratios"] == [None, None]
                    continue
                ratios = [
                    case["timings"][peer]["median_seconds"]
                    / case["timings"][ours]["median_seconds"]
                    for case in cases
                ]
                assert comparison["ratios"] == pytest.approx(ratios)
                assert comparison["worst"] == pytest.approx(min(ratios))
                mean = statistics.geometric_mean(ratios)
                assert comparison["geometric_mean"] == pytest.approx(mean)

        assert document["emulated"] or not document["suites"]["gemm"]["cases"][0]["left_out"]
        layer = document["suites"]["linear"]["cases"][0]
        assert layer["left_out"]["torchao rowwise"].startswith("missing")
        decibels = layer["timings"]["octavo rowwise"]["signal_to_noise_db"]
        assert decibels == pytest.approx({"Y": 28.5, "dX": 28.5, "dW": 28.5}, abs=1)

    def test_prints_tables_and_says_that_fp8_is_emulated(self):
        outcome = run("linear", "--device", "cpu")
        assert outcome.exit_code == 0
        for text in "emulated", "octavo rowwise beside bf16", "worst", "dW", "not timed":
            assert text in outcome.stdout
        assert "gemm" not in outcome.stdout

    def test_leaves_contenders_out(self):
        words = ["--without", "torchao", "--without", "rowwise"]
        outcome = run("linear", *words, "--device", "cpu", "--json")
        for case in json.loads(outcome.stdout)["suites"]["linear"]["cases"]:
            assert list(case["timings"]) == ["octavo tensorwise", "octavo blockwise", "bf16"]
            assert not case["left_out"]
        assert "octavo blockwise beside bf16" in outcome.stderr
        assert "rowwise" not in outcome.stderr

    def test_has_our_times_without_any_peer(self):
        outcome = run("linear", "--without", "torchao", "--without", "bf16", "--device", "cpu")
        assert outcome.stdout.count("64,128,128") == 3

    @pytest.mark.parametrize("shape", ["1,1,1", "3,130,17"])
    def test_takes_shapes_that_peers_refuse(self, shape):
        suites = "gemm", "linear", "grid", "sparse", "quantize"
        outcome = run(*suites, "--shape", shape, "--device", "cpu", "--json")
        assert outcome.exit_code == 0, outcome.stderr

    def test_a_wrong_product_fails_the_run(self, monkeypatch):
        monkeypatch.setattr(gemm, "matmul", lambda a, b, **_: octavo.matmul(a, b).roll(1, 0))
        outcome = run("gemm", "--device", "cpu", "--json")
        assert (outcome.exit_code, outcome.stdout) == (1, "")
        assert "octavo row at 16,256,512: wrong result" in outcome.stderr.splitlines()[-1]

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (
                ["conv"],
                "'grid', 'model', 'layers', 'step', 'experts', 'sparse', 'graph', 'decode', "
                "'quantize', 'codec' or 'optimizer'",
            ),
            (["gemm", "--shape", "1", "2", "3"], "joined by commas"),
            (["gemm", "--shape", "0,2,3"], "positive"),
            (["linear", "--shape", "2,3"], "tokens,in,out"),
            (["quantize", "--shape", "2,3,4,5"], "rows,columns or experts,rows,columns"),
            (["--shape", "2,3,4,5,6,7"], "M,N,K for gemm"),
            (["model", "--shape", "1,8,100,64", "--device", "cpu"], "a multiple of 64"),
            (["linear", "--without", "ao", "--device", "cpu"], "'torchao' or 'bf16'"),
            (["linear", "--without", "octavo", "--device", "cpu"], "none of Octavo's"),
            (["experts", "--series", "rows"], "'layer', 'product', 'block'"),
            (["linear", "--series", "rows"], "only one each"),
            (["experts", "--series", "block", "--shape", "2,3,4,5"], "experts,top,tokens"),
            (["--device", "tpu"], "cpu, cuda or cuda:N"),
        ],
    )
    def test_bad_arguments_get_one_line(self, arguments, message):
        outcome = run(*arguments)
        assert (outcome.exit_code, outcome.stdout) == (1, "")
        (line,) = outcome.stderr.splitlines()
        assert message in line
