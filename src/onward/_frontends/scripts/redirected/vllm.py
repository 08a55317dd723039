"""Found in place of the real package under `onward exec`."""

from onward._frontends.scripts.redirect import stand_in

if __name__ == "vllm":
    stand_in(__name__)
