"""The order in which the vision stage works, and what it shares."""

import contextlib
import threading

import pytest

from operators.generation.images.reader import ImageLimits, ImageReader
from operators.generation.images.stage import ImageJob, VisionStage
from operators.machine.cpus import Threads
from operators.models.prepare import prepare_model
from scheduler.shares import Tenant
from tests.support.images import part_of, user
from tests.support.vision_models import random_image, save_tiny_vision_model

ALICE, BOB = Tenant("alice"), Tenant("bob")


class HeldCores:
    def __init__(self):
        self.go_on = threading.Event()

    def turn(self, tenants):
        return contextlib.nullcontext(self.go_on.wait(60))

    def lend(self):
        pass


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return prepare_model(str(save_tiny_vision_model(tmp_path_factory.mktemp("m"), "idefics3")))


def order_of(model, *jobs):
    """Each job is an image's seed, and further fields. Also gives how many were encoded."""
    cores, reader, order = HeldCores(), ImageReader(model, ImageLimits()), []
    with contextlib.closing(VisionStage(model, Threads(1), cores)) as stage:
        futures = []
        for index, (seed, *fields) in enumerate(jobs):
            part = part_of(random_image(50, 50, seed), detail="auto")
            [file] = reader.read([user(part)], None)[1]
            futures.append(stage.embed(ImageJob(file, *fields)))
            futures[-1].add_done_callback(lambda _, index=index: order.append(index))
        cores.go_on.set()
        for future in futures:
            future.result()
    return order, stage.stats()["images"]


def test_a_key_does_not_wait_for_the_images_of_another(model):
    assert order_of(model, *((n, ALICE) for n in range(4)), (9, BOB))[0].index(4) <= 1


def test_flex_goes_last_and_a_low_priority_first(model):
    flex = Tenant("bob", is_flex=True)
    assert order_of(model, (0, flex), (1, ALICE), (2, ALICE, None, -1))[0] == [2, 1, 0]


def test_an_image_is_shared_only_within_a_key_and_a_salt(model):
    assert order_of(model, (0, ALICE), (0, ALICE))[1] == 1
    assert order_of(model, (0, ALICE), (0, BOB), (0, ALICE, "salt"))[1] == 3
