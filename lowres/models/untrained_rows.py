"""Find out whether pretraining left the output row of the token that ends an answer untrained, as base models do."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

from safetensors import SafetensorError
from torch import Tensor

from lowres.errors import LowresError
from lowres.models.pretrained import Pretrained, read_tensors

_SAMPLE = 256  # rows of each kind
# As shares of a typical row's length, and of the row's own. SmolLM2-135M's `<|im_end|>` is 0.014 from an unused row,
# and 0.14 after instruction tuning.
_ZERO, _SAME = 1e-3, 0.04


class EndOfTurn(NamedTuple):
    source: Pretrained
    tokenizer: Any
    token_id: int
    matrix: str  # the name of the output layer's weights in a run
    rows: int

    def warnings(self) -> Iterator[str]:
        """Warn if the row is untrained. Weights that are not on this machine are not checked."""
        matrix = self._read()
        if matrix is not None and (sign := self._sign_of_no_training(matrix)):
            token = self.tokenizer.convert_ids_to_tokens(self.token_id)
            yield (
                f"warning: `{token}` ends each answer, but its output row in {self.source.name} was never trained "
                f'({sign}) and stays frozen, so answers may not end; add it to `model.new_tokens`: ["{token}"]'
            )

    def download(self) -> None:
        """Download the file that has the matrix."""
        with suppress(LowresError):  # loading the model reports it
            self.source.stored_tensors(self._is_matrix)

    def _is_matrix(self, name: str) -> bool:
        return name.split(".")[-2:] == self.matrix.split(".")[-2:]  # the files' prefixes vary

    def _read(self) -> Tensor | None:
        """Map the matrix from its file, so that only the rows that are used are read."""
        paths = self.source.local_weight_files()
        found = (matrix for path in paths for matrix in read_tensors(path, self._is_matrix).values())
        with suppress(OSError, ValueError, SafetensorError):
            return next((matrix for matrix in found if len(matrix) == self.rows > self.token_id), None)
        return None

    def _sign_of_no_training(self, matrix: Tensor) -> str | None:
        row, rows = matrix[self.token_id].float(), self.rows
        if row.norm() <= _ZERO * matrix[:: max(1, rows // _SAMPLE)].float().norm(dim=1).median():
            return "it is zero"
        # Unused rows are those of reserved tokens, and the spare ones at the end.
        added = sorted(self.tokenizer.added_tokens_decoder, key=lambda number: abs(number - self.token_id))
        nearby = range(self.token_id - _SAMPLE // 2, self.token_id + _SAMPLE // 2)
        candidates = {*added[:_SAMPLE], *nearby, *range(rows - _SAMPLE, rows)} - {self.token_id}
        others = matrix[sorted(number for number in candidates if 0 <= number < rows)].float()
        same = int(((others - row).norm(dim=1) <= _SAME * row.norm()).sum())
        return f"it is the same as {same} other{'s' * (same > 1)}" if same else None
