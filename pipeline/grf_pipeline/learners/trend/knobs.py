import json, os
K = dict(reach=4, mu=[50,1.0,0,0,.8,.95,10], tau=[25,.5,.7,1,.2,.95,5], own=[12,.3,.7,2,.1,.95,5], centre=0, sweeps=800, index=1, a=1.0, absence=0.0, review=0.2, infl=1, tilt=.25,
   sparse=2.5, forest=0., learner=0., vg=1., vd=1., vu=1., denoise=1, recentre=1, trees=.75, rows=.6, strong=5, hot=0, anneal=.2)
K.update(json.loads(os.environ.get("KNOBS","{}")))
