"""The stage that suggests options for a bad row that was skipped."""

from calibfeed_server.pipeline.samples import Samples
from calibfeed_server.pipeline.stages.base import FoldStage
from calibfeed_server.pipeline.stages.rendering import Render


class Suggest(FoldStage):
    """Adds the options that read a source's first bad row to its message.

    Trying options costs several renderings, and no later bad row is ever shown.
    """

    _done = False

    def remember(self, samples: Samples) -> None:
        if self._done:
            return
        if first := next((each for each in samples.about[~samples.live] if each.problem), None):
            if first.unclear:
                first.problem = f"{first.problem[:-1]}{Render(self.context).hint(first.unclear)}."
            first.unclear, self._done = None, True
