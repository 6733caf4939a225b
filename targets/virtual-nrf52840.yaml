description: A simulated nRF52840 behind a simulated CMSIS-DAP probe, driven by pyOCD
extends: nrf52840-dk
pyocd: {probe: "hilvirtual:private"}
serial: {port: "hilvirtual://private"}
