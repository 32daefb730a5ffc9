"""Label images under any ordinary naming: beside their photos, or in a folder of any name."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from mrcnn.datasets.file_search import IMAGE_SUFFIXES, contents, files_under, fold, split_named, subfolders, with_suffix
from mrcnn.datasets.formats.base import Priority
from mrcnn.datasets.formats.label_images import LabelImages
from mrcnn.datasets.formats.label_pictures import LOSSY_SUFFIXES, look_like_labels
from mrcnn.datasets.formats.pairing import is_photo_word, mask_word_in, pair_up, stem_of
from mrcnn.datasets.problems import some
from mrcnn.datasets.records import SplitAnnotations, argument

# With more folders than this, each is taken to hold one photo or video, and not one kind of picture.
_MOST_FOLDERS = 64
_OWN_ENDING = re.compile(r"(.+)([-_. ][a-z]+[-_. ][a-z]+)")
_Files = Mapping[Path, Sequence[Path]]  # the pictures under each folder


class PairedImages(LabelImages):
    name, priority = "labels", Priority.GUESS
    options_used = ("label_values", "masks")

    def read_layout(self) -> SplitAnnotations:
        return self._read_side_by_side() or self._read_two_folders()

    def _read_side_by_side(self) -> SplitAnnotations:
        files, asked = with_suffix(contents(self.source), *IMAGE_SUFFIXES), self.options.masks
        kinds, photo_names = defaultdict[str | None, list[Path]](list), {fold(file.name) for file in files}
        lossy_stems = {file.stem for file in with_suffix(files, *LOSSY_SUFFIXES)}
        for file in files:
            suffix = file.suffix.lower()
            if self._is_asked_for(file):
                kinds[asked].append(file)
            elif fold(file.stem) in photo_names or (file.stem in lossy_stems and suffix not in LOSSY_SUFFIXES):
                kinds[suffix].append(file)
            else:
                kinds[mask_word_in(file.stem)].append(file)
        photos = kinds.pop(None, [])
        paired = {
            str(kind): masks
            for kind, masks in kinds.items()
            if asked in (None, kind)
            and (pairs := pair_up(photos, masks, asked))
            and (asked or look_like_labels(list(pairs), if_blank=not str(kind).startswith(".")))
        }
        if not paired and not asked:
            return self._read_by_ending(photos, [file for masks in kinds.values() for file in masks])
        if len(paired) > 1:
            raise self._ambiguous([f"{kind} (as in {masks[0].name})" for kind, masks in paired.items()])
        return [(None, self.read_pairs(photos, masks)) for masks in paired.values()]

    def _read_by_ending(self, photos: Sequence[Path], files: Sequence[Path]) -> SplitAnnotations:
        """Read masks whose names end in an extra word, such as a_cell_mask.png beside a.png."""
        stems, endings = {stem_of(photo) for photo in photos}, defaultdict[str, list[Path]](list)
        for file in files:
            if (match := _OWN_ENDING.fullmatch(stem_of(file))) and match[1] in stems:
                endings[match[2]].append(file)
        found = [ending for ending, masks in endings.items() if look_like_labels(masks)]
        if len(found) > 1:
            raise self._ambiguous(found)
        return [
            each
            for ending in found
            for each in PairedImages(self.source, self.root, replace(self.options, masks=ending)).read_layout()
        ]

    def _read_two_folders(self) -> SplitAnnotations:
        if not 2 <= len(folders := subfolders(self.source)) <= _MOST_FOLDERS:
            return []
        files = {folder: held for folder in folders if (held := files_under(folder, *IMAGE_SUFFIXES))}
        masks, found = self._masks_among(files), SplitAnnotations()
        photo_folders = {each: self._photo_folder(each, masks, files) for each in masks}
        pairs = {mask_folder: folder for mask_folder, folder in photo_folders.items() if folder}
        if len(set(pairs.values())) < len(pairs):
            raise self._ambiguous([f"{folder.name}/" for folder in pairs])
        for mask_folder, folder in pairs.items():
            own = self.read_folders(folder, mask_folder, masks[mask_folder])
            if own and not self.options.masks:
                own[0][1].report("assumed", mask_folder, f"{mask_folder.name}/ has the masks of {folder.name}/")
            found += [(split_named(folder.name) or split, annotations) for split, annotations in own]
        return found

    def _masks_among(self, files: _Files) -> _Files:
        if self.options.masks:
            asked = {folder: [file for file in held if self._is_asked_for(file)] for folder, held in files.items()}
            # A folder with the photos too is read by itself, later.
            whole = (x for x in asked if asked[x] and (mask_word_in(x.name) or len(asked[x]) == len(files[x])))
            return {folder: asked[folder] for folder in whole}
        named = [x for x in files if mask_word_in(x.name) and look_like_labels(files[x], if_blank=True)]
        return {folder: files[folder] for folder in named or (x for x in files if look_like_labels(files[x]))}

    def _is_asked_for(self, file: Path) -> bool:
        if not self.options.masks:
            return False
        asked, folders = fold(Path(self.options.masks).name), file.parts[len(self.source.parts) : -1]
        in_folder = any(fold(x) == asked or (fold(x).endswith(asked) and mask_word_in(x)) for x in folders)
        return in_folder or stem_of(file).endswith(asked) or fold(file.name).endswith(asked)

    def _photo_folder(self, mask_folder: Path, masks: _Files, files: _Files) -> Path | None:
        others = [x for x in files if x not in masks] or [x for x in files if x != mask_folder]
        # A folder's name may begin its masks' folder's name, as with plateA/ and plateA_masks/.
        namesakes = [x for x in others if fold(mask_folder.name).startswith(fold(x.name))]
        candidates = sorted(namesakes, key=lambda x: len(x.name))[-1:] or [
            x for x in others if split_named(x.name) == split_named(mask_folder.name)
        ]
        candidates = [x for x in candidates if self._go_together(files[x], masks[mask_folder], mask_folder)]
        # Other masks, and previews of them, may pair up as well as the photos do.
        for is_likelier in (lambda x: is_photo_word(x.name), lambda x: not look_like_labels(files[x])):
            if len(candidates) > 1:
                candidates = list(filter(is_likelier, candidates)) or candidates
        if len(candidates) > 1:
            raise ValueError(
                f"The masks in {mask_folder} fit the pictures in {some([f'{x.name}/' for x in candidates])}. "
                "Move away those that are not the photos to learn from."
            )
        return candidates[0] if candidates else None

    def _go_together(self, photos: Sequence[Path], masks: Sequence[Path], mask_folder: Path) -> bool:
        is_named = bool(self.options.masks or mask_word_in(mask_folder.name) or mask_word_in(masks[0].stem))
        try:
            paired = len(pair_up(photos, masks, self.options.masks, by_numbers=is_named))
        except ValueError:  # a photo is there twice, which is explained when the folders are read
            return is_named
        return paired >= (1 if is_named else len(masks) / 2)

    def _ambiguous(self, candidates: Sequence[str]) -> ValueError:
        return ValueError(
            f"The masks in {self.source} could be {some(candidates)}. Name the right ones with {argument('masks')}."
        )
