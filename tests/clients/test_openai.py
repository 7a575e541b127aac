"""OpenAI's own SDK against the server."""

import base64

import openai
import pytest

pytestmark = pytest.mark.filterwarnings("ignore:The Sora API")


@pytest.fixture
def videos(server, monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=server.token) as client:
        assert [model.id for model in client.models.list()] == ["minimax-h3"]
        yield client.videos


def media_of(mp4):
    """The encoded frames and sound, without the index and the tags."""
    return mp4[mp4.index(b"mdat") :]


def finished(videos, video):
    video = videos.poll(video.id, poll_interval_ms=20)
    assert (video.status, video.progress) == ("completed", 100), video
    return video


def test_a_video_has_the_frames_and_the_sound_of_the_same_request_on_the_command_line(server, videos):
    request = {"prompt": "A fox.", "model": "sora-2", "size": "60x30", "seconds": "4", "extra_body": {"seed": 5}}
    flags = ["--prompt=A fox.", "--width=64", "--height=32", "--crop=60x30", "--seconds=4", "--trim=4", "--seed=5"]
    video = videos.create_and_poll(**request, poll_interval_ms=20)
    assert (video.status, video.size, video.seconds, video.prompt) == ("completed", "60x30", "4", "A fox.")
    assert media_of(videos.download_content(video.id).read()) == media_of(server.made_directly(*flags))
    assert videos.download_content(video.id, variant="thumbnail").read().startswith(b"\xff\xd8")

    expected = media_of(server.made_directly(*flags, "--image", server.photo))
    url = "data:image/png;base64," + base64.b64encode(server.photo.read_bytes()).decode()
    # The SDK takes any dict for a file, and raises. It sends one that is in `extra_body`.
    as_url = {"extra_body": {"seed": 5, "input_reference": {"image_url": url}}}
    for reference in [{"input_reference": server.photo}, as_url]:
        video = finished(videos, videos.create(**request | reference))
        assert media_of(videos.download_content(video.id).read()) == expected


def test_it_remixes_extends_edits_lists_and_deletes(videos):
    first = finished(videos, videos.create(prompt="A fox.", seconds="2"))
    remix = finished(videos, videos.remix(first.id, prompt="A hare."))
    assert (remix.remixed_from_video_id, remix.prompt, remix.seconds) == (first.id, "A hare.", "2")
    upload = ("clip.mp4", videos.download_content(first.id).read(), "video/mp4")
    longer = finished(videos, videos.extend(video=upload, prompt="It runs.", seconds="1"))
    assert longer.seconds == "3"
    edited = finished(videos, videos.edit(video=openai.omit, prompt="Night.", extra_body={"video": {"id": first.id}}))
    assert (edited.size, edited.seconds) == (first.size, "2")

    ids = [video.id for video in [first, remix, longer, edited]]
    assert [video.id for video in videos.list(limit=3, order="asc")] == ids
    assert [videos.delete(video.id).id for video in videos.list(limit=1)] == ids[::-1]
    assert videos.list().data == []


def test_errors_are_the_sdks_own(server, videos):
    with pytest.raises(openai.NotFoundError):
        videos.retrieve("video_0")
    with pytest.raises(openai.BadRequestError) as refusal:
        videos.create(prompt="A fox.", size="wide")
    assert (refusal.value.param, refusal.value.type) == ("size", "invalid_request_error")
    with pytest.raises(openai.AuthenticationError):
        openai.OpenAI(base_url=f"{server.url}/v1", api_key="wrong").videos.list()
