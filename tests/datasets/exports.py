"""One labelled set of photos, written as each annotation tool would write it."""

import json

import numpy as np
import yaml
from PIL import Image

HEIGHT, WIDTH = 40, 64
CLASSES = ["bolt", "écrou"]


def scenes(seed, count=3):
    """{photo's stem: [(class name, (x1, y1, x2, y2))]}: rectangles that do not touch, of both classes."""
    rng = np.random.default_rng(seed)

    def box(slot):
        x1, y1 = 16 * slot + rng.integers(0, 5), rng.integers(0, 15)
        return int(x1), int(y1), int(x1 + rng.integers(4, 11)), int(y1 + rng.integers(4, 26))

    return {
        f"фото {seed}-{index}": [(CLASSES[slot % 2], box(slot)) for slot in range(rng.integers(2, 5))]
        for index in range(count)
    }


def mask_of(box):
    mask = np.zeros((HEIGHT, WIDTH), bool)
    mask[box[1] : box[3], box[0] : box[2]] = True
    return mask


def corners(box):
    return [[box[0], box[1]], [box[2], box[1]], [box[2], box[3]], [box[0], box[3]]]


def write(path, content, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, np.ndarray):
        Image.fromarray(content).save(path)
    else:
        path.write_text(content if isinstance(content, str) else json.dumps(content, ensure_ascii=False), encoding)
    return path


def write_photos(folder, photos):
    for stem, objects in photos.items():
        pixels = np.random.default_rng(list(stem.encode())).integers(0, 60, (HEIGHT, WIDTH, 3), np.uint8)
        for name, box in objects:
            pixels[mask_of(box), CLASSES.index(name)] = 255
        write(folder / f"{stem}.png", pixels)


def coco_document(photos):
    objects = [(index, *each) for index, own in enumerate(photos.values()) for each in own]
    return {
        "images": [{"id": i, "file_name": f"{x}.png", "height": HEIGHT, "width": WIDTH} for i, x in enumerate(photos)],
        "categories": [{"id": 3 * index + 2, "name": name} for index, name in enumerate(CLASSES)],
        "annotations": [
            {"id": n, "image_id": i, "category_id": 3 * CLASSES.index(name) + 2, "segmentation": [flat(box)]}
            for n, (i, name, box) in enumerate(objects)
        ],
    }


def flat(box):
    return np.ravel(corners(box)).tolist()


def coco(root, split, photos, encoding="utf-8"):
    write_photos(root / f"{split}2017", photos)
    write(root / f"annotations/instances_{split}2017.json", coco_document(photos), encoding)


def via(root, split, photos, encoding="utf-8"):
    def region(name, box):
        shape = {"name": "polygon", "all_points_x": flat(box)[::2], "all_points_y": flat(box)[1::2]}
        return {"shape_attributes": shape, "region_attributes": {"kind": name}}

    write_photos(root / split, photos)
    entries = {x: {"filename": f"{x}.png", "regions": [region(*each) for each in own]} for x, own in photos.items()}
    write(root / split / "labels.json", entries, encoding)


def labelme(root, split, photos, encoding="utf-8"):
    write_photos(root / split, photos)
    for stem, objects in photos.items():
        shapes = [{"label": name, "points": corners(box), "group_id": None} for name, box in objects]
        document = {
            "shapes": shapes,
            "imagePath": f"..\\Photos\\{stem}.PNG",
            "imageHeight": HEIGHT,
            "imageWidth": WIDTH,
        }
        write(root / split / f"{stem}.json", document, encoding)


def yolo(root, split, photos, encoding="utf-8"):
    write_photos(root / split / "images", photos)
    for stem, objects in photos.items():
        lines = [[CLASSES.index(name), *np.divide(corners(box), (WIDTH, HEIGHT)).ravel()] for name, box in objects]
        write(root / split / f"labels/{stem}.txt", "".join(" ".join(map(str, x)) + "\r\n" for x in lines), encoding)
    description = {"train": "../train/images", "val": "C:\\sets\\val\\images", "names": CLASSES}
    write(root / "data.yaml", yaml.dump(description, allow_unicode=True), encoding)


def voc(root, split, photos, encoding="utf-8"):
    write_photos(root / "JPEGImages", photos)
    write(root / f"ImageSets/Segmentation/{split}.txt", "\n".join(photos), encoding)
    for stem, objects in photos.items():
        box_form = "<bndbox><xmin>{}</xmin><ymin>{}</ymin><xmax>{}</xmax><ymax>{}</ymax></bndbox>"
        # Boxes that are too large, and masks in another order: only reading the masks gives the answer.
        entries = [f"<object><name>{n}</name>{box_form.format(*np.add(b, [0, 0, 1, 1]))}</object>" for n, b in objects]
        write(root / f"Annotations/{stem}.xml", f"<annotation>{''.join(entries)}</annotation>", encoding)
        labels = sum(mask_of(box) * (len(objects) - n) for n, (_, box) in enumerate(objects)).astype(np.uint8)
        labels[:, -1] = 255
        picture = Image.fromarray(labels)
        picture.putpalette(list(range(256)) * 3)
        (root / "SegmentationObject").mkdir(exist_ok=True)
        picture.save(root / f"SegmentationObject/{stem}.png")


def label_images(root, split, photos, encoding="utf-8"):
    write_photos(root / "Images" / split, photos)
    write(root / "classes.txt", "\n".join(CLASSES), encoding)
    for stem, objects in photos.items():
        labels = sum(mask_of(box) * (CLASSES.index(name) + 1) for name, box in objects)
        write(root / "Masks" / split / f"{stem}_mask.png", labels.astype(np.uint8))


def mask_files(root, split, photos, encoding=None):
    for stem, objects in photos.items():
        write_photos(root / f"stage1_{split}" / stem / "images", {stem: objects})
        for number, (_, box) in enumerate(objects):
            write(root / f"stage1_{split}" / stem / f"masks/{number}.png", mask_of(box) * np.uint8(255))


WRITERS = [coco, via, labelme, yolo, voc, label_images, mask_files]


def contents_of(dataset):
    """As `scenes` gives them, with each photo's objects from left to right. Every mask must be a full rectangle."""
    result = {}
    for image_id in dataset.image_ids:
        masks, class_ids = dataset.load_mask(image_id)
        assert masks.shape[:2] == dataset.load_image(image_id).shape[:2]
        objects = []
        for index, class_id in enumerate(class_ids):
            ys, xs = np.nonzero(masks[..., index])
            box = xs.min(), ys.min(), xs.max() + 1, ys.max() + 1
            assert len(ys) == (box[2] - box[0]) * (box[3] - box[1])
            objects.append((dataset.class_names[class_id], box))
        stem = dataset.image_info[image_id]["path"].replace("\\", "/").rpartition("/")[2].rpartition(".")[0]
        result[stem] = sorted(objects, key=lambda each: each[1])
    return result
