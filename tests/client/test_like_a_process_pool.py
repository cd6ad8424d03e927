"""A script's calls behave as they would under `ProcessPoolExecutor`."""

import subprocess
import sys
import textwrap

import pytest

LIBRARY = """
    import itertools, random, threading
    from dataclasses import dataclass

    @dataclass
    class Settings:
        rate: int = 1

    class Sampler:
        def __init__(self):
            self.generator = random.Random()

        def draw(self):
            return self.generator.random()

    sampler, counter, lock = Sampler(), itertools.count(), threading.Lock()
    MISSING, settings, seen = object(), Settings(), []
    draw = lambda: sampler.draw()
    model = None

    def is_missing(value):
        return value is MISSING

    def rate():
        return settings.rate

    def count_seen():
        return len(seen)
"""


@pytest.fixture
def run_script(shared_cluster, tmp_path):
    def run(text, *arguments):
        (tmp_path / "library.py").write_text(textwrap.dedent(LIBRARY))
        (tmp_path / "script.py").write_text(textwrap.dedent(text))
        command, environment = [sys.executable, "script.py", *arguments], shared_cluster.cli.env
        done = subprocess.run(command, cwd=tmp_path, env=environment, text=True, capture_output=True, timeout=100)
        assert (done.returncode, done.stderr) == (0, "")
        return done.stdout

    return run


def test_no_generator_of_a_module_travels_with_a_function(run_script):
    script = """
        import random
        from functools import partial
        from random import uniform, random as builtin_method
        from library import counter, draw, sampler as renamed
        from cohortq import Client

        random.seed(0)
        method, own = renamed.draw, random.Random()

        def by_default(generator=renamed): return generator.draw()
        def by_closure():
            from library import sampler
            return lambda: sampler.draw()
        class Trial:
            source = renamed
            def __call__(self): return self.source.draw()

        draws = [lambda: uniform(0, 1), lambda: builtin_method(), lambda: draw(), lambda: renamed.draw()]
        draws += [lambda: method(), by_default, by_closure(), Trial(), random.random, partial(uniform, 0, 1)]
        draws += [lambda: next(counter), lambda: own.random(), partial(lambda _: own.random(), 0)]
        with Client() as client:
            in_turn = client.options(node="n1")
            print([len({in_turn.submit(each).result() for _ in range(3)}) for each in draws])
            fresh = client.options(resources={"gpu": 1})
            print(len(set(fresh.map(lambda _: uniform(0, 1), range(2)))))
    """
    assert run_script(script) == f"{[3] * 13}\n2\n"


def test_a_modules_objects_are_the_nodes_own_with_the_scripts_settings(run_script):
    script = """
        import sys
        import library
        from library import MISSING, lock, seen, settings
        from cohortq import Client

        library.model = model = ["loaded by the script"]

        def look():
            with lock:
                seen.append(1)
            return library.is_missing(MISSING), library.count_seen(), settings.rate, library.rate(), model, sys.argv

        with Client() as client:
            for settings.rate in 2, 3:
                print(*client.options(node="n1").submit(look).result())
    """
    rest = "['loaded by the script'] ['script.py', '--fast']"
    assert run_script(script, "--fast") == f"True 1 2 2 {rest}\nTrue 2 3 3 {rest}\n"


def test_a_call_can_pickle_its_scripts_definitions_and_give_them_to_pools(run_script):
    script = """
        import multiprocessing, pickle
        from concurrent.futures import ProcessPoolExecutor
        from dataclasses import dataclass
        from cohortq import Client

        factor = 1

        @dataclass
        class Point:
            x: int
            def scaled(self): return self.x * factor

        @dataclass
        class Unsent:
            x: int

        def set_factor(value):
            global factor
            factor = value

        def scale(point): return Point(point.scaled())

        def in_pool(method, given):
            with multiprocessing.get_context(method).Pool(1, set_factor, [3]) as pool:
                return pool.map(scale, [Point(1)]) + pool.map(given, [Point(2)])

        def in_executor(function, point):
            with ProcessPoolExecutor(1) as executor:
                return executor.submit(function, point).result()

        class Actor:
            class Nested: pass
            def copy(self, point): return pickle.loads(pickle.dumps([point, scale, Actor.Nested()]))[0]

        if __name__ == "__main__":
            with Client() as client:
                for method in "fork", "spawn", "forkserver":
                    assert client.submit(in_pool, method, scale).result() == [Point(3), Point(6)], method
                assert client.submit(in_executor, scale, Point(5)).result() == Point(5)
                assert client.submit(pickle.loads, pickle.dumps(Unsent(1))).result() == Unsent(1)
                assert client.actor(Actor).copy(Point(1)).result() == Point(1)
            factor = 10
            assert Point(1).scaled() == 10, "A result must not replace the methods of the script's class."
    """
    run_script(script)


def test_a_script_with_no_main_guard_is_never_run_again(run_script):
    script = """
        import functools, multiprocessing
        from cohortq import Client

        @functools.cache
        def double(x): return -double(-x) if x < 0 else 2 * x

        def in_pool(method, function):
            with multiprocessing.get_context(method).Pool(1) as pool:
                return pool.map(function, [-1])

        with Client() as client:
            print(client.submit(in_pool, "fork", double).result(), client.submit(in_pool, "spawn", abs).result())
    """
    assert run_script(script) == "[-2] [1]\n"


def test_a_scripts_globals_last_between_calls_and_a_methods_object_does_not(run_script):
    script = """
        from cohortq import Client

        calls, step = [], 1

        class Tally:
            total = 0
            def add(self):
                calls.append(step)
                self.total += 1
                return sum(calls), self.total

        with Client() as client:
            for step in 1, 1, 5:
                print(*client.options(node="n1").submit(Tally().add).result())
    """
    assert run_script(script) == "1 1\n2 1\n5 1\n"
