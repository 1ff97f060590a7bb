"""Images as the parts of a chat's messages."""

import base64
import io


def file_of(image, format="PNG", **options):
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def base64_of(image):
    """Takes an image, or a file's bytes."""
    return base64.b64encode(image if isinstance(image, bytes) else file_of(image)).decode()


def uri_of(image):
    return f"data:image/png;base64,{base64_of(image)}"


def part_of(image, **fields):
    return {"type": "image_url", "image_url": {"url": uri_of(image), **fields}}


def user(*pieces):
    """Takes texts, parts, images and files' bytes."""

    def as_part(piece):
        if isinstance(piece, str):
            return {"type": "text", "text": piece}
        return piece if isinstance(piece, dict) else part_of(piece)

    return {"role": "user", "content": list(map(as_part, pieces))}


def images_encoded(stats):
    return sum(replica["images"] for replica in stats["replicas"] if replica["stage"] == "vision")
