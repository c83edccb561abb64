"""Real servers on loopback, and OpenAI's own client."""

import json
import random
import re
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from http.client import HTTPConnection
from types import SimpleNamespace

import jsonschema
import openai
import pytest
from helpers import launcher
from prometheus_client.parser import text_string_to_metric_families
from starlette.datastructures import Headers

from samebits.sparse_ops import BadInput, Sampler
from samebits.verify import Engine, Request
from samebits.verify.server.errors import Refusal
from samebits.verify.server.guard import Guard

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of /v1/completions
HELLO = [{"role": "user", "content": "hello, a secret"}]
SCHEMA = {
    "type": "object",
    "properties": {"a": {"enum": ["x", "é"]}, "b": {"type": "integer", "minimum": 0, "maximum": 99}},
}
SCHEMA |= {"required": ["a", "b"], "additionalProperties": False}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
ENDLESS = {"model": "model", "prompt": "a", "max_tokens": 1000, "logit_bias": {"2": -100}, "seed": 0}


@contextmanager
def serving(checkpoint, *options, ranks=1):
    command, environment = launcher(ranks)
    command = [*command, *map(str, ("serve", checkpoint, "--port", 0, "--api_key=one", "--api_key=two", *options))]
    with subprocess.Popen(
        command, stderr=subprocess.STDOUT, stdout=subprocess.PIPE, text=True, env=environment
    ) as process:
        try:
            port = next(int(found[1]) for line in process.stdout if (found := re.search(r"127.0.0.1:(\d+)/v1", line)))
            with openai.OpenAI(
                base_url=f"http://127.0.0.1:{port}/v1", api_key="one", max_retries=0, timeout=120
            ) as client:
                yield SimpleNamespace(client=client, port=port, process=process)
        finally:
            process.terminate()
            log = process.communicate(timeout=60)[0]
    assert "secret" not in log
    assert ranks > 1 or (process.returncode, "Traceback" in log) == (0, False), log


@pytest.fixture(scope="module")
def server(talker):
    with serving(talker.model) as running:
        yield running


def send(server, path="/v1/completions", body=None, **headers):
    connection = HTTPConnection("127.0.0.1", server.port, timeout=60)
    headers = {"Authorization": "Bearer one", "Content-Type": "application/json"} | headers
    data = json.dumps(body) if isinstance(body, dict) else body
    connection.request("GET" if body is None else "POST", path, data, headers)
    return connection


def fetch(server, *args, **headers):
    with closing(send(server, *args, **headers)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def metric(server, name):
    families = text_string_to_metric_families(fetch(server, "/metrics")[1])
    return sum(x.value for family in families for x in family.samples if x.name == f"samebits_{name}")


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def mixed_requests(count):
    chance = random.Random(0)
    for index in range(count):
        start = chance.choice(["", "hello there " * 6, "a long start " * 10])
        text = start + "".join(chance.choices("hel tö😀", k=chance.randrange(1, 20)))
        options = {
            "model": "model",
            "seed": index,
            "temperature": chance.choice([0, 0, 0.7]),
            "n": chance.choice([1, 1, 2]),
        }
        options |= {"max_tokens": chance.choice([1, 20, 60]), "stop": chance.choice([None, "a", ["e", "xy"]])}
        options |= chance.choice([{}, {"top_p": 0.8, "frequency_penalty": 0.5}, {"extra_body": {"min_p": 0.1}}])
        if chance.random() < 0.3:
            yield options | {"prompt": text, "logprobs": chance.choice([None, 2]), "echo": chance.random() < 0.3}
        else:
            schema = {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}}
            more = chance.choice([{}, {}, {"logprobs": True, "top_logprobs": 2}, schema])
            yield options | more | {"messages": [{"role": "user", "content": text}]}


def answer(client, options, stream=False, leave=False):
    """Each choice's text, log-probabilities and reason, and the counts of tokens."""
    create = client.completions.create if "prompt" in options else client.chat.completions.create
    response = create(**options, **{"stream": True, "stream_options": {"include_usage": True}} if stream else {})
    if leave:
        return response.close()
    choices = [["", [], None] for _ in range(options.get("n", 1))]
    for part in response if stream else [response]:
        for x in part.choices:
            own = choices[x.index]
            own[0] += x.text if "prompt" in options else (x.delta if stream else x.message).content or ""
            if x.logprobs and "prompt" in options:
                own[1] += zip(*x.logprobs.model_dump().values(), strict=True)
            elif x.logprobs:
                own[1] += x.logprobs.model_dump()["content"]
            own[2] = x.finish_reason
    return choices, part.usage.prompt_tokens, part.usage.completion_tokens


@pytest.fixture(scope="module")
def alone(talker):
    with serving(talker.model, "--batch=1", "--no_prefix_cache", "--no_prompt_lookup") as plain:
        # However the clients are timed, the last one's choices start together and outgrow a short memory.
        asked = [*mixed_requests(200), ENDLESS | {"n": 4, "max_tokens": 250}]
        return [(options, answer(plain.client, options)) for options in asked]


@pytest.mark.parametrize("setting", ["cache", "no cache", "draft", "short of memory", "two ranks"])
def test_each_gets_the_bytes_that_it_gets_alone(talker, alone, setting):
    options = {"no cache": ["--no_prefix_cache"], "draft": ["--draft", talker.draft]}.get(setting, [])
    options += ["--memory", 0.00025, "--draft", talker.draft] * (setting in ("short of memory", "two ranks"))
    cases = alone[:200:10] if setting == "two ranks" else alone
    with serving(talker.model, *options, ranks=1 + (setting == "two ranks")) as busy, ThreadPoolExecutor(16) as clients:

        def check(index):
            if index % 5 == 0:
                answer(busy.client, cases[index][0], stream=True, leave=True)
            assert answer(busy.client, cases[index][0], stream=index % 2) == cases[index][1]

        assert len(list(clients.map(check, range(len(cases))))) == len(cases)
        wait_for(lambda: metric(busy, "running") + metric(busy, "waiting") == 0)
        assert (metric(busy, "cached_tokens_total") > 0) == (setting != "no cache")
        assert setting != "short of memory" or metric(busy, "preemptions_total") > 0


def test_it_agrees_with_python_and_numbers_its_choices_by_seed(server, talker):
    engine, (card,) = Engine(talker.model), server.client.models.list()
    response = server.client.chat.completions.create(
        model=card.id, messages=HELLO, seed=5, n=2, max_completion_tokens=9
    )
    replies = [engine.generate(Request(None, HELLO, 9, Sampler(temperature=1, seed=seed))) for seed in (5, 6)]
    assert [x.message.content for x in response.choices] == [x.text for x in replies]
    assert (response.system_fingerprint, card.model_hash) == (f"fp_{engine.model_hash[:16]}", engine.model_hash)


def test_scoring_a_prompt(server, talker):
    options = {"model": "model", "logprobs": 0, "temperature": 0}
    made = server.client.completions.create(prompt=[5, 6], max_tokens=4, extra_body={"receipt": True}, **options)
    scored = server.client.completions.create(
        prompt=[[5, 6, *made.receipt["new_tokens"]], [9]], max_tokens=0, echo=True, **options
    )
    first, second = (x.logprobs.token_logprobs for x in scored.choices)
    assert (first[0], first[2:], second) == (None, made.choices[0].logprobs.token_logprobs, [None])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"stop": list("abcdefgh"), "logit_bias": {"70": 2}, "presence_penalty": 1},
        {"response_format": {"type": "json_schema", "json_schema": {"name": "s", "schema": SCHEMA}}},
        {"tools": TOOLS, "tool_choice": "required", "parallel_tool_calls": False},
    ],
)
def test_receipts_replay_with_the_seed_that_was_drawn(server, talker, cli, tmp_path, options, stream):
    messages = [{"role": "system", "content": "<|end|>"}, *HELLO]
    options = options | {"model": "model", "messages": messages, "max_tokens": 150, "extra_body": {"receipt": True}}
    if stream:
        with server.client.chat.completions.stream(**options) as events:
            receipt = [x.chunk for x in events if x.type == "chunk"][-1].receipt
            message = events.current_completion_snapshot.choices[0].message
    else:
        receipt, message = (x := server.client.chat.completions.create(**options)).receipt, x.choices[0].message
    assert (receipt["messages"], receipt["text"]) == (messages, message.content or "")
    if "stop" not in options:
        jsonschema.validate(json.loads(message.content or message.tool_calls[0].function.arguments), SCHEMA)

    def status(**changes):
        (tmp_path / "receipt.json").write_text(json.dumps(receipt | changes))
        return cli("verify", talker.model, "--replay", tmp_path / "receipt.json").status

    assert status() == 0
    for key, other in {
        "messages": HELLO,
        "tools": None,
        "schema": None,
        "tool_calls": [],
        "rendered_prompt": "",
    }.items():
        assert receipt[key] == other or status(**{key: other}) in (1, 2)
    assert server.client.chat.completions.create(**options).receipt["sampling"]["seed"] != receipt["sampling"]["seed"]


@pytest.mark.parametrize(
    ("changes", "status", "word"),
    [
        ({"model": "other"}, 404, "other"),
        ({"mirostat": 1}, 400, "mirostat"),
        ({"suffix": "a"}, 400, "suffix"),
        ({"best_of": 3}, 400, "best_of"),
        ({"n": 17}, 400, "n"),
        ({"prompt": ["a"] * 17}, 400, "16 choices"),
        ({"prompt": ""}, 400, "empty"),
        ({"prompt": "a" * 25}, 400, "context limit of 1024"),
        ({"prompt": "a" * 2 * 10**6}, 400, "context limit"),
        ({"prompt": "\ud800"}, 400, "body"),
        ({"temperature": "1"}, 400, "temperature"),
        ({"top_p": float("nan")}, 400, "top_p"),
        ({"logit_bias": {"288": 1}}, 400, "vocabulary"),
        ({"logprobs": 21}, 400, "logprobs"),
        ({"stream_options": {}}, 400, "stream"),
        ({"stream": True, "response_format": {"type": "json_schema"}}, 400, "json_schema"),
    ],
)
def test_refusals(server, changes, status, word):
    found, text = fetch(server, "/v1/completions", ENDLESS | changes)
    assert (found, word in json.loads(text)["error"]["message"]) == (status, True)


def test_the_guards(server):
    for path, body, headers, status in [
        ("/health", None, {"Authorization": ""}, 200),
        ("/metrics", None, {"Authorization": ""}, 401),
        ("/v1/models", None, {"Authorization": "Bearer on"}, 401),
        ("/v1/models", None, {"Host": "rebound.example"}, 403),
        ("/v1/models", None, {"Host": f"localhost:{server.port}"}, 200),
        ("/v1/models", None, {"Origin": "null"}, 403),
        ("/v1/models", None, {"Sec-Fetch-Site": "cross-site"}, 403),
        ("/docs", None, {}, 404),
        ("/v1/completions", "{}", {"Content-Type": "text/plain"}, 415),
        ("/v1/completions", "", {"Content-Length": str(2**30)}, 413),
        ("/v1/completions", iter([b" " * 2**21, b" "]), {}, 413),
        ("/v1/completions", "[" * 10**5, {}, 400),
    ]:
        assert fetch(server, path, body, **headers)[0] == status, (path, headers)


def test_another_address_needs_a_key():
    with pytest.raises(BadInput, match="api_key"):
        Guard("192.0.2.1", [], [])
    with pytest.raises(BadInput, match="not empty"):
        Guard("192.0.2.1", [""], [])
    for host in ("192.0.2.1:80", "[2001:db8::1]", "LLM.example"):
        headers = Headers({"host": host, "authorization": "Bearer k"})
        assert Guard("192.0.2.1", ["k"], ["llm.example"]).admit("/metrics", headers)
        with pytest.raises(Refusal, match="Host"):
            Guard("127.0.0.1", [], []).admit("/metrics", headers)


def test_keys_share_no_prefix(server):
    def cached(key, **options):
        client = server.client.with_options(api_key=key)
        return client.completions.create(
            model="model", prompt="z" * 70, **options
        ).usage.prompt_tokens_details.cached_tokens

    assert [cached("one"), cached("one"), cached("two"), cached("two", user="a"), cached("two")] == [0, 64, 0, 0, 64]


def test_a_full_queue_those_who_leave_and_sigterm(talker):
    with serving(talker.model, "--batch=1", "--queue=15", "--no_prefix_cache") as small:
        for stream in (False, True):
            with closing(send(small, body=ENDLESS | {"n": 16, "stream": stream})):
                wait_for(lambda: metric(small, "running"))
                assert fetch(small, "/v1/completions", ENDLESS)[0] == 429
            wait_for(lambda: metric(small, "running") + metric(small, "waiting") == 0)
        assert metric(small, "cancelled_total") > 16 > metric(small, "new_tokens_total") / 1000
        with closing(send(small, body=ENDLESS | {"n": 3})) as connection:
            wait_for(lambda: metric(small, "running"))
            small.process.send_signal(signal.SIGTERM)
            assert json.load(connection.getresponse())["usage"]["completion_tokens"] == 3000
        assert small.process.wait(30) == 0
