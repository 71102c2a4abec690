"""Writing the logs of experiment trackers for tests."""

import json
import struct
import zlib

BLOCK = 32768


def events(folder, scalars, *, began=1000.0, purge_step=None):
    """`scalars` maps a tag to its values by step. They are logged a second apart, with tensorboardX's own classes."""
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter
    from tensorboardX.summary import scalar

    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"events.out.tfevents.{began:.0f}.host"
    written = [Event(wall_time=began, file_version="brain.Event:2")]
    if purge_step is not None:
        written.append(Event(wall_time=began, step=purge_step, session_log=SessionLog(status=SessionLog.START)))
    points = sorted((step, tag, value) for tag, values in scalars.items() for step, value in values.items())
    written += [Event(wall_time=began + n, step=s, summary=scalar(t, v)) for n, (s, t, v) in enumerate(points, start=1)]
    writer = RecordWriter(str(path))
    for event in written:
        writer.write(event.SerializeToString())
    writer.close()
    return path


def mlflow_run(folder, scalars, *, stage="active"):
    for name, values in scalars.items():
        (file := folder / "metrics" / name).parent.mkdir(parents=True, exist_ok=True)
        pairs = values.items() if isinstance(values, dict) else values
        file.write_text("".join(f"{1_700_000_000_000 + n} {value} {step}\n" for n, (step, value) in enumerate(pairs)))
    (folder / "meta.yaml").write_text(f"lifecycle_stage: {stage}\nrun_id: {folder.name}\n")
    return folder


def _varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + _varint(number >> 7)


def _field(number, data):
    return _varint(number << 3 | 2) + _varint(len(data)) + data


def wandb_run(folder, rows):
    out = bytearray(b":W&B\xe1\xbe\0")
    for index, row in enumerate(rows):
        items = {"_step": index, "_timestamp": 1000.0 + index, **row}.items()
        cells = (_field(2, key.encode()) + _field(16, json.dumps(value).encode()) for key, value in items)
        left, is_first = _field(2, b"".join(_field(1, cell) for cell in cells)), True
        while left:
            if (room := BLOCK - len(out) % BLOCK) < 7:
                out += bytes(room)
                continue
            piece, left = left[: room - 7], left[room - 7 :]
            part = bytes([(2 if left else 1) if is_first else 3 if left else 4])
            out += struct.pack("<IH", zlib.crc32(part + piece), len(piece)) + part + piece
            is_first = False
    folder.mkdir(parents=True, exist_ok=True)
    (path := folder / f"run-{folder.name.rpartition('-')[2]}.wandb").write_bytes(out)
    return path


def table(path, values, counter="step", metric="val_loss"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"{counter},{metric}\n" + "".join(f"{count},{value}\n" for count, value in values.items()))
    return path
