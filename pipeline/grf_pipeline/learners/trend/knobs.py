import json, os
K = dict(reach=4, mu=[60,1.0,0,0,.8,.95,10], tau=[30,.5,2.3,1,.3,.95,5], own=[20,.3,2.3,2,.2,.95,5], centre=0, sweeps=600, index=1, a=1.0, absence=0.0, review=0.2, infl=1, tilt=.15,
   sparse=2.5, forest=0., learner=0., vg=1., vd=1., vu=1., denoise=1, recentre=1, trees=.75, rows=.6, strong=3, hot=-3, cutindex=1, long=300, anneal=.2)
K.update(json.loads(os.environ.get("KNOBS","{}")))
