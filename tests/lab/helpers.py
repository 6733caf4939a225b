import json
import sys
import time

NRF = "extends: nrf52840-dk\nserial: null\n"


def power_command(name, action="cycle"):
    return json.dumps([sys.executable, "-m", "hil.virtual", "power", name, action])


def pool_of(names):
    return NRF + f"pool: {json.dumps([f'hilvirtual:{name}' for name in names])}\n"


def wait_until(condition, timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.05)
