"""Fallback fonts for labels in scripts that matplotlib's default font lacks."""

from collections.abc import Callable
from functools import lru_cache, wraps
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.font_manager import FontEntry, findfont, fontManager, get_font
from matplotlib.ft2font import FT2Font
from matplotlib.text import Text

_NORMAL_WEIGHT = 400


def use_fallback_fonts[**P](plot: Callable[P, Axes]) -> Callable[P, Axes]:
    """Make `plot` append installed fonts to each text that its own font cannot render."""

    @wraps(plot)
    def plot_with_fallback(*args: P.args, **kwargs: P.kwargs) -> Axes:
        ax = plot(*args, **kwargs)
        missing_by_text = {text: _find_missing_characters(text) for text in ax.findobj(Text)}
        families = _find_font_families(frozenset().union(*missing_by_text.values()))
        for text, missing in missing_by_text.items():
            if missing:
                text.set_fontfamily(list(dict.fromkeys([*text.get_fontfamily(), *families])))
        return ax

    return plot_with_fallback


def _find_missing_characters(text: Text) -> set[str]:
    if text.get_text().isascii():
        return set()
    font = get_font(findfont(text.get_fontproperties()))
    characters = set(text.get_text()) - {"\n"}
    return {character for character in characters if not font.get_char_index(ord(character))}


@lru_cache
def _find_font_families(characters: frozenset[str]) -> tuple[str, ...]:
    """Choose installed font families that cover `characters`, widest coverage first."""
    if not characters:
        return ()
    coverage: dict[str, set[str]] = {}
    for entry in sorted(fontManager.ttflist, key=_rank_font):
        # "Last Resort" maps every character to a placeholder. Matplotlib's list can be stale.
        if entry.name in coverage or "Last Resort" in entry.name or not Path(entry.fname).exists():
            continue
        font = FT2Font(entry.fname, face_index=entry.index)
        coverage[entry.name] = {
            character for character in characters if font.get_char_index(ord(character))
        }
    families = []
    missing = set(characters)
    while any(missing & covered for covered in coverage.values()):
        families.append(max(coverage, key=lambda name: len(missing & coverage[name])))
        missing -= coverage[families[-1]]
    return tuple(families)


def _rank_font(entry: FontEntry) -> tuple[bool, bool, bool, str]:
    """Sort upright, regular, sans-serif fonts first."""
    is_regular = entry.weight == _NORMAL_WEIGHT
    return entry.style != "normal", not is_regular, "Sans" not in entry.name, entry.name
