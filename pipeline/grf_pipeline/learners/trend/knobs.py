import json, os
K = dict(mu=[50,1.0,0,0], tau=[25,.5,.7,1], own=[12,.3,.7,1], centre=0, sweeps=800, index=1, a=1.0, absence=0.0, review=0.2, infl=1, tilt=.25,
   sparse=2.5, forest=0., learner=0., vg=1., vd=1., vu=1., denoise=1, recentre=1, trees=.75, rows=.6, strong=0)
K.update(json.loads(os.environ.get("KNOBS","{}")))
