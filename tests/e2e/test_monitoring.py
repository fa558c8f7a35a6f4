"""What operators see, through a real Prometheus and a real browser."""

import json
import re
import shutil
import signal
import subprocess
from contextlib import ExitStack
from pathlib import Path

import pytest
from actors import (
    ABSURD,
    HOSTILE,
    NAMES,
    PAGE,
    actors_fixture,  # noqa: F401
    cli,
    get,
    said,
)
from playwright.sync_api import expect, sync_playwright
from processes import COMMAND, free_ports, wait_for

from bridge_flower.devices.monitoring.prometheus import serving_metrics


def needs(program):
    return pytest.mark.skipif(not shutil.which(program), reason=f"{program} is not on PATH")


@needs("promtool")
def test_the_metrics_follow_prometheus_conventions():
    [port], link = free_ports(1), {"bytes_per_second": 1, "score": 1}
    status = said(rounds=9, accuracy=1, loss=1, certificate_expiry=1, neighbours={HOSTILE: link})
    with serving_metrics(str(port), lambda: status):
        text = get(port, "/metrics").text
    subprocess.run(["promtool", "check", "metrics"], input=text, text=True, check=True)


@needs("chromium")
def test_the_page_is_live_in_a_browser_and_hostile_text_stays_text(actors):
    markup = "</li></svg><script>alert(2)</script>"
    actors.claims[HOSTILE] |= ABSURD | {"storage": markup}
    actors.link("a", HOSTILE).update(heard=False, problem=markup)
    requests, complaints = [], []
    with ExitStack() as stack:
        line = [COMMAND, "watch", "f.toml", "--port", "0", "--interval", "0.5"]
        watch = stack.enter_context(subprocess.Popen(line, stdout=subprocess.PIPE, text=True))
        stack.callback(watch.kill)
        [address] = re.findall(r"http://\S+", watch.stdout.readline())
        browser = stack.enter_context(sync_playwright()).chromium.launch(
            executable_path=shutil.which("chromium"),
            args=["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--disable-quic"],
        )
        page = browser.new_page()
        page.on("request", lambda request: requests.append(request.url))
        for event in ("console", "pageerror", "dialog"):
            page.on(event, lambda complaint: complaints.append(str(complaint)))
        page.goto(address)
        expect.set_options(timeout=60_000)

        expect(page.locator("td:first-child")).to_have_text(NAMES)
        expect(page.locator("#notes li", has_text=markup)).to_have_count(2)
        expect(page.locator(".node title").last).to_contain_text(HOSTILE)
        assert page.locator("img, body script").count() == 0

        actors.open["d"].close()
        for judge in "abc":
            actors.link(HOSTILE, judge)["suspect"] = True
            actors.claims[judge]["accuracy"] = 0.95
        expect(page.locator("#graph .node:has(.absent) text")).to_have_text(["d"])
        expect(page.locator("#graph .node:has(.bad) title")).to_contain_text(HOSTILE)
        expect(page.locator("td:last-child").last).to_have_text("suspect: 3 of 3")
        rise = page.evaluate("document.querySelector('.curve[data-node]').getBBox().height")
        assert rise > 50  # of 152, although one peer claims an accuracy of -1e300
        assert (complaints, [url for url in requests if not url.startswith(address)]) == ([], [])
        with pytest.raises(Exception, match="TrustedHTML"):
            page.evaluate("document.body.innerHTML = '<b>'")

        watch.send_signal(signal.SIGTERM)
        assert watch.wait(60) == 130
        expect(page.locator("#updated")).to_contain_text("does not answer")


def save_examples():
    for name in ("prometheus.yml", "alerts.yml"):
        [text] = re.findall(f"<!-- {name} -->\n```yaml\n(.*?)```", PAGE, re.DOTALL)
        Path(name).write_text(text)


@needs("promtool")
def test_the_guides_alerts_fire_when_they_should():
    def series(name, values, **labels):
        written = ",".join(f"{label}={text!r}" for label, text in labels.items())
        return {"series": f"bridge_flower_{name}{{{written}}}", "values": values}

    save_examples()
    inputs = [
        series("round", "5x60", instance="stuck"),
        series("round", "5+1x60", instance="fine"),
        series("round", "5x60", instance="done"),
        *(
            series("state", f"{int(i == 'done')}x60", instance=i, state="finished")
            for i in ("stuck", "fine", "done")
        ),
        series("neighbour_suspect", "1x60", instance="liar", neighbour="framed"),
        series("neighbour_suspect", "1x60", instance="stuck", neighbour="liar"),
        series("neighbour_suspect", "1x60", instance="fine", neighbour="liar"),
        series("neighbour_unusual", "0x60", instance="liar", neighbour="framed"),
        *(
            series(f"neighbour_{kind}", f"{int(kind == said)}x60", instance=i, neighbour="mild")
            for i, said in (("stuck", "suspect"), ("fine", "unusual"))
            for kind in ("suspect", "unusual")
        ),
        series("certificate_expiry_timestamp_seconds", "86400x60", instance="stuck"),
        series("certificate_expiry_timestamp_seconds", "8640000x60", instance="fine"),
    ]
    firing = {
        "PeerStalled": {"instance": "stuck"},
        "NodeSuspected": {"neighbour": "liar"},
        "NodeUnusual": {"neighbour": "mild"},
        "CertificateExpiring": {"instance": "stuck"},
    }
    alerts = [
        {"eval_time": "50m", "alertname": name, "exp_alerts": [{"exp_labels": labels}]}
        for name, labels in firing.items()
    ]
    tests = [{"interval": "1m", "input_series": inputs, "alert_rule_test": alerts}]
    Path("test.yml").write_text(json.dumps({"rule_files": ["alerts.yml"], "tests": tests}))
    subprocess.run(["promtool", "check", "config", "prometheus.yml"], check=True)
    subprocess.run(["promtool", "test", "rules", "test.yml"], check=True)


@needs("prometheus")
def test_a_real_prometheus_scrapes_a_real_peer():
    one, two, metrics, web = free_ports(4)
    Path("f.toml").write_text(
        'algorithm = "dgd"\nrounds = "unlimited"\nround-interval = 0.2\neval-every = 1\n'
        f'edges = [["a", "b"]]\n[addresses]\na = "127.0.0.1:{one}"\nb = "127.0.0.1:{two}"\n'
    )
    save_examples()
    config = Path("prometheus.yml").read_text().replace("15s", "1s")
    Path("prometheus.yml").write_text(config.replace(":9464", f":{metrics}"))

    def asked(query):
        try:
            reply = get(web, f"/api/v1/query?query=bridge_flower_{query}")
        except OSError:
            return []
        return json.loads(reply.text)["data"]["result"] if reply.status == 200 else []

    def learning():
        peers = json.loads(cli("status", "f.toml", "--insecure", "--json").stdout)["peers"]
        return [(peer["round"] or 0) > 4 and (peer["accuracy"] or 0) > 0.5 for peer in peers]

    peer = [COMMAND, "peer", "f.toml", "--insecure", "--node"]
    with ExitStack() as stack:
        for line in (
            [*peer, "a", "--metrics", str(metrics)],
            [*peer, "b"],
            [
                "prometheus",
                "--config.file=prometheus.yml",
                "--storage.tsdb.path=data",
                f"--web.listen-address=127.0.0.1:{web}",
            ],
        ):
            stack.callback(stack.enter_context(subprocess.Popen(line)).kill)
        wait_for(lambda: asked("round>5") and asked("accuracy>0.5"))
        wait_for(lambda: asked("neighbour_heard==1"))
        assert [each["metric"]["neighbour"] for each in asked("neighbour_heard")] == ["b"]
        wait_for(lambda: learning() == [True, True], 60)
