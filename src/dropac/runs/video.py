"""A video of a policy's first evaluation episode."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from dropac.envs.stepping import Stepper
from dropac.errors import InputError, import_extra
from dropac.training.episodes import Episodes


@contextmanager
def recording(path: Path | None, stepper: Stepper) -> Iterator[Callable[[Episodes], None] | None]:
    if path is None:
        yield None
        return
    if path.suffix.lower() not in (".mp4", ".gif"):
        raise InputError(f"The video must end in .mp4 or .gif, unlike {path}.")
    import_extra("imageio_ffmpeg", "video", "Recording a video")
    imageio = import_extra("imageio.v2", "video", "Recording a video")
    env, done = stepper.envs[0], False
    rate = env.metadata.get("render_fps", 30)
    pace = {"duration": 1000 / rate} if path.suffix.lower() == ".gif" else {"fps": rate, "macro_block_size": 2}
    path.parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as stack:
        writer = None

        def watch(episodes: Episodes) -> None:
            nonlocal done, writer
            if not done:
                frame = _frame(env)
                # Opened late, so that an environment that cannot draw leaves an existing file alone.
                if writer is None:
                    writer = stack.enter_context(imageio.get_writer(path, **pace))
                writer.append_data(frame)
                done = episodes.running[0].length == 0

        yield watch


def _frame(env: Any) -> Any:
    try:
        frame = env.render()
    except Exception as error:
        raise InputError(
            f"The environment could not draw a frame: {error}. "
            "With MuJoCo and no screen, set MUJOCO_GL=egl or MUJOCO_GL=osmesa."
        ) from error
    if frame is None:
        raise InputError("The environment draws no frames. Give it the render mode 'rgb_array'.")
    return frame
