"""`export --to float`: a checkpoint's weights decoded into an ordinary model. Other exports start from it."""

from hfquant.targets import About

ABOUT = About("float", default_recipe=None, exports=True)
