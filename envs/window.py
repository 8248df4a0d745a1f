"""A live window for rendered frames."""

import numpy as np

from maddpg.core.errors import require


class Window:
    def __init__(self) -> None:
        self._pygame = require("pygame", "video")
        self._clock = self._pygame.time.Clock()

    def show(self, frame: np.ndarray, fps: float) -> None:
        """Draw an (H, W, 3) frame, at most `fps` a second. Closing the window acts as Ctrl-C."""
        pygame = self._pygame
        pygame.display.init()  # again each time, since closing an mpe2 environment quits pygame
        screen = pygame.display.get_surface() or pygame.display.set_mode(frame.shape[1::-1])
        pygame.display.set_caption("maddpg")
        if any(event.type == pygame.QUIT for event in pygame.event.get()):
            raise KeyboardInterrupt
        pygame.surfarray.blit_array(screen, frame.swapaxes(0, 1))
        pygame.display.flip()
        self._clock.tick(fps)

    def close(self) -> None:
        self._pygame.display.quit()
