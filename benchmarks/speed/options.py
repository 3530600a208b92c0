"""Options for sessions that take turns."""

import onnxruntime as ort


def quiet_options(threads: int) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    # An idle session's threads would spin on the cores of the next contender.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options
