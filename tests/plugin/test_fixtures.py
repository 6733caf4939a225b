from tests.plugin.helpers import XDIST


def test_every_test_starts_fresh_on_one_connection_a_target(project):
    project.save(
        "test_a.py",
        """
        import hil, pytest

        connections, buffers = {}, []

        @pytest.fixture(scope="module")
        def fw(device):
            image = device.load("counter.c")
            image.bump()
            device.timeout_s = 77
            return image

        @pytest.fixture(scope="class")
        def seen_by_a_wider_fixture(fw):
            return fw.counter

        @pytest.fixture
        def bumped(fw):
            return fw.bump()

        @pytest.mark.parametrize("again", range(2))
        def test_fresh(device, fw, again):
            assert (fw.bump(), device.timeout_s) == (1, 10)
            assert connections.setdefault(device.target.name, device) is device
            device.timeout_s = 55

        class TestWider:
            def test_it_does_not_see_the_previous_test(self, seen_by_a_wider_fixture):
                assert seen_by_a_wider_fixture == 0

        def test_a_function_fixture_is_part_of_the_test(fw, bumped):
            assert (bumped, fw.bump()) == (1, 2)

        @pytest.mark.hil_no_reset
        def test_no_reset(fw):
            assert fw.bump() == 3

        def test_a_buffer_before_the_image_is_used(device, fw):
            buffers.append(device.alloc(4, "int32"))
            assert fw.bump() == 1

        def test_buffers_end_with_their_test(fw):
            with pytest.raises(hil.StaleHandle):
                buffers.pop().read()
        """,
    )
    project.run("--target=host,qemu-cortex-m3").assert_outcomes(passed=14)


def test_relative_paths_start_where_they_are_given(project):
    project.save("shared é/which.c", "int which(void) { return 1; }")
    project.save("shared é/deep er/which.c", "int which(void) { return 2; }")
    project.save(
        "shared é/conftest.py",
        """
        import pytest

        @pytest.fixture
        def from_conftest(device):
            yield device.load("which.c").which()
            assert device.load("which.c").which() == 1
        """,
    )
    project.save(
        "shared é/deep er/test_a.py",
        """
        def test_both(device, from_conftest):
            assert (from_conftest, device.load("which.c").which()) == (1, 2)

        def test_on_demand(request):
            assert request.getfixturevalue("from_conftest") == 1
            assert request.getfixturevalue("device").load("which.c").which() == 2
        """,
    )
    project.run().assert_outcomes(passed=2)


def test_a_device_on_demand_cannot_quietly_leave_out_a_target(project):
    project.save("test_a.py", "def test_a(request): request.getfixturevalue('device')")
    result = project.run("--target=host,qemu-cortex-m3")
    assert result.ret == 1
    result.stdout.fnmatch_lines(["*cannot run once per target*"])


def test_an_image_that_is_kept_from_another_target_cannot_pass_for_this_one(project):
    project.save("targets/other.yaml", "extends: host")
    project.save(
        "test_a.py",
        """
        import pytest

        @pytest.fixture(scope="module")
        def fw(request):  # pytest cannot tell that this depends on the target
            return request.getfixturevalue("device").load("counter.c")

        kept = {}

        def test_from_a_fixture(device, fw):
            assert fw.add(2, 3) == 5

        def test_from_a_cache(device):
            assert kept.setdefault("fw", device.load("counter.c")).add(2, 3) == 5

        def test_its_own(device):
            assert device.load("counter.c").add(2, 3) == 5
        """,
    )
    result = project.run("--target=host,other")
    result.assert_outcomes(passed=4, failed=2)
    result.stdout.fnmatch_lines(["*this test is for other, but used an image that was kept from host*"] * 2)


def test_a_device_on_demand_is_held_to_the_baseline(project):
    test = """
        def test_a(request):
            request.getfixturevalue("device").load("counter.c", cflags=["{}"]).add.measure(2, 3)

        def test_plain(): pass
        """
    options = ("--target=qemu-cortex-m3", "--hil-baseline=baseline.json")
    project.save("test_a.py", test.format("-O2"))
    project.run(*options, "--hil-baseline-update").assert_outcomes(passed=2)
    project.save("test_a.py", test.format("-O0") + "# changed")
    result = project.run(*options)
    result.assert_outcomes(failed=1, passed=1)
    result.stdout.fnmatch_lines(["*add on qemu-cortex-m3: *"])


def test_hypothesis_accepts_the_fixture(project):
    project.save(
        "test_a.py",
        """
        from hypothesis import given, settings, strategies as st

        @settings(deadline=None, derandomize=True, max_examples=10)
        @given(st.integers(-99, 99))
        def test_add(device, x):
            assert device.load("counter.c").add(x, 1) == x + 1
        """,
    )
    project.run("-p", "_hypothesis_pytestplugin").assert_outcomes(passed=1)


def test_two_devices_in_one_test(project):
    project.save(
        "test_a.py",
        """
        def test_two(device, hil_connect):
            twin, other = hil_connect(), hil_connect("qemu-cortex-m3")
            images = [each.load("counter.c") for each in (device, twin, other)]
            assert [image.bump() for image in images * 2] == [1, 1, 1, 2, 2, 2]
            assert (twin.target.name, other.target.name) == ("host", "qemu-cortex-m3")

        def test_one(device):
            assert device.load("counter.c").bump() == 1
        """,
    )
    project.run().assert_outcomes(passed=2)


def test_xdist_keeps_a_no_reset_test_behind_its_predecessor(project):
    project.save(
        "test_a.py",
        """
        import pytest

        @pytest.fixture(scope="module")
        def fw(device):
            return device.load("counter.c")

        STEPS = [1, *(pytest.param(count, marks=pytest.mark.hil_no_reset) for count in range(2, 8))]

        @pytest.mark.parametrize("count", STEPS * 3)
        def test_chain(fw, count):
            assert fw.bump() == count
        """,
    )
    result = project.run(*XDIST, "-n2", "-v")
    result.assert_outcomes(passed=21)
    result.stdout.fnmatch_lines_random(["*gw0* PASSED *", "*gw1* PASSED *"])
