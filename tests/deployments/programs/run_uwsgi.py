import pyuwsgi

pyuwsgi.run()
