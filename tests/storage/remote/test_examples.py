"""The examples of docs/remote.md, with the servers on loopback in place of those that they name."""

from support import FIXTURES, ROOT, copy_of
from support.manual import command_lines, examples


def test_the_shell_examples(cli, s3, web):
    run = FIXTURES / "hf/trainer"
    s3.upload(run, "run")
    copy_of(run / "checkpoint-18/model.safetensors", web.folder / "model.safetensors")
    (block,) = examples(ROOT / "docs/remote.md", "sh")
    block = block.replace("s3://bucket/", s3.url("")).replace("https://example.com", web.url)
    results = {}
    for _, command, *arguments in command_lines(block):
        if not arguments[0].startswith("hf://"):  # No Hub runs on loopback. A slow test reads that model.
            assert all(word.startswith((s3.url(""), web.url)) for word in arguments if "://" in word)
            done = cli(command, *arguments, "--json")
            assert done.code == 0, done.err
            results[command] = done.json
    assert results["diff"]["verdict"] == "identical"
    assert cli("diff", f"{run}@best", results["convert"]["path"]).code == 0
    assert s3.url("run/checkpoint-18") in [each["path"] for each in results["prune"]["keep"]]
